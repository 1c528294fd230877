"""The fused block and patch merging, for every library. The map keeps its own layout throughout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from jit_kernels import window_attention
from workbench.patches.fallback import is_plain_linear
from workbench.patches.fused_swin import obstacles
from workbench.patches.fused_swin.chain import Fused
from workbench.patches.fused_swin.stream import Stream, autocast_dtype, norm_dtype
from workbench.patches.windows import MASKED_SCORE, Axes, map_to_windows, windows_to_map

Layer = Callable[[Tensor], Tensor]


@dataclass
class Affine:
    """A Linear layer that no module holds."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass
class Attention:
    """One call's window attention. Those fields that `jk.window_attention` also has mean the same."""

    qkv: Layer
    proj: Layer
    window: Axes
    shift: Axes
    bias: Tensor
    scale: float | Tensor | None
    cosine: bool
    pad_first: bool
    dropout: float
    """The probability of dropout after `proj`."""
    masked_score: float = MASKED_SCORE

    def __call__(self, x: Tensor) -> Tensor:
        size, split = x.shape[1:-1], (3, self.bias.shape[0], -1)
        is_padded = any(extent % width for extent, width in zip(size, self.window, strict=True))
        padding = _output_for_zeros(self.qkv, x) if is_padded else None
        attended = window_attention(
            torch.unflatten(self.qkv(x), -1, split),
            self.window,
            self.shift,
            bias=self.bias,
            scale=self.scale,
            cosine=self.cosine,
            padding=None if padding is None else padding.view(split),
            pad_first=self.pad_first,
            masked_score=self.masked_score,
        )
        x = self.proj(attended)
        if self.dropout > 0:  # on the windows, to drop what the library would with the same seed
            tokens = map_to_windows(x, self.window, self.shift, pad_first=self.pad_first)
            tokens = functional.dropout(tokens, self.dropout)
            x = windows_to_map(tokens, size, self.window, self.shift, pad_first=self.pad_first)
        return x


def run_block(
    stream: Stream,
    branches: Sequence[Layer],
    norms: Sequence[nn.LayerNorm],
    drop_paths: Sequence[nn.Module | None],
    *,
    post_norm: bool,
) -> Stream:
    """`x + drop_path(branch(norm(x)))` for each branch; or as in Swin V2, `x + drop_path(norm(branch(x)))`."""
    dtype = autocast_dtype(stream.x)
    for branch, norm, drop_path in zip(branches, norms, drop_paths, strict=True):
        x, residual = stream.cast(dtype) if post_norm else stream.normalized(norm, dtype)
        del stream  # memory peaks in the branch
        x = branch(x)
        scale = _drop_path_scale(drop_path, x, norm_dtype(x) if post_norm else x.dtype)
        stream = Stream(x, residual, scale, norm if post_norm else None)
    return stream


class FusedMerging(Fused):
    """Patch merging with the norm before the Linear layer."""

    fused_layers: ClassVar = {"norm": obstacles.layer_norm, "reduction": obstacles.linear}
    norm: nn.LayerNorm
    reduction: nn.Linear

    def run_fused(self, stream: Stream) -> Stream:
        return Stream(self.reduction(stream.merged(self.norm, autocast_dtype(stream.x))))


class FusedMergingV2(FusedMerging):
    """With the norm after it, so the patches are gathered by a copy."""

    def run_fused(self, stream: Stream) -> Stream:
        x, _ = stream.cast(autocast_dtype(stream.x))
        height, width = x.shape[-3:-1]
        if height % 2 or width % 2:
            x = functional.pad(x, (0, 0, 0, width % 2, 0, height % 2))
        # (..., H/2, row, W/2, column, C) -> (..., H/2, W/2, column, row, C)
        x = self.reduction(x.unflatten(-2, (-1, 2)).unflatten(-4, (-1, 2)).movedim(-4, -2).flatten(-3))
        return Stream(Stream(x).normalized(self.norm, norm_dtype(x))[0])


def on_tokens(layer: Layer) -> Layer:
    """Calls it on (batch, tokens, channels), as timm and transformers call an MLP, so that its hooks see no change."""
    return lambda x: layer(x.flatten(1, 2)).view_as(x)


def relative_bias(table: Tensor, index: Tensor, window: Axes) -> Tensor:
    """(heads, tokens, tokens), from a table of (offsets, heads)."""
    # Its backward takes two kernels where that of indexing takes a dozen, but may sum in the table's dtype.
    if table.itemsize < 4 and table.requires_grad and torch.is_grad_enabled():
        table = table.float()
    return torch.embedding(table, index.view(window[0] * window[1], -1)).permute(2, 0, 1)


def continuous_bias(mlp: nn.Module, offsets: Tensor, index: Tensor, window: Axes) -> Tensor:
    """The same for Swin V2, whose table is computed. The sigmoid comes before the lookup, where it is less work."""
    return relative_bias(16 * mlp(offsets).flatten(0, -2).sigmoid(), index, window)


def _output_for_zeros(qkv: Any, x: Tensor) -> Tensor | None:
    """The libraries pad the input of their qkv layer, so this is a padded token's q, k and v."""
    output: Tensor | None = (
        qkv.bias if isinstance(qkv, Affine) or is_plain_linear(qkv) else qkv(x.new_zeros(1, 1, x.shape[-1]))
    )
    return output


def _drop_path_scale(drop_path: nn.Module | None, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The library's own layer draws the factors, so they are the ones that it would apply to x."""
    if drop_path is None or not drop_path.training or type(drop_path) is nn.Identity:
        return None
    scale: Tensor = drop_path(x.new_ones((x.shape[0], *[1] * (x.ndim - 1)), dtype=dtype))
    return scale
