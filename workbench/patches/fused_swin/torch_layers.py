"""torch's own layers around a Swin's blocks: the patch embedding, the first and last norms, and containers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.patches.fallback import is_watched
from workbench.patches.fused_swin.chain import Fused, run_chain
from workbench.patches.fused_swin.stream import Stream, autocast_dtype, norm_dtype
from workbench.patches.swap import Obstacle, Swap

_NO_PATCHES = Obstacle(
    "the patch embedding is no dense convolution over separate patches", "Its blocks are still fused, so ignore this."
)


class _TorchLayer(Fused):
    def forward(self, input: Tensor) -> Any:  # torch's name for it, which a caller may use
        return super().forward(input)


class Sequential(_TorchLayer, nn.Sequential):
    def run_fused(self, stream: Stream) -> Stream:
        return run_chain(self, stream)


class LayerNorm(_TorchLayer, nn.LayerNorm):
    def run_fused(self, stream: Stream) -> Stream:
        return Stream(stream.normalized(self, norm_dtype(stream.x))[0])


class _PatchProjection(_TorchLayer):
    """A convolution whose patches do not overlap is a matrix product, and that lands in channels-last."""

    def fusion_obstacle(self: Any) -> Obstacle | None:
        is_dense = self.groups == 1 and max(self.dilation) == 1 and self.padding == (0,) * len(self.stride)
        return None if is_dense and self.stride == self.kernel_size else _NO_PATCHES

    def run_fused(self: Any, stream: Stream) -> Stream:
        x, patch = stream.total(), self.weight.shape[2:]
        if x.ndim != self.weight.ndim or x.shape[1] != self.weight.shape[1]:  # unbatched, or for torch to refuse
            return Stream(super(Fused, self).forward(x))
        for axis, width in enumerate(patch, start=2):
            x = x.unfold(axis, width, width)
        patches = x.movedim(1, 1 + len(patch))  # (batch, *size, channels, *patch)
        if dtype := autocast_dtype(x):
            patches = patches.to(dtype, memory_format=torch.contiguous_format)  # one copy, where there would be two
        x = functional.linear(patches.flatten(1 + len(patch)), self.weight.flatten(1), self.bias).movedim(-1, 1)
        return Stream(x.contiguous() if is_watched(self) else x)  # a hook may call `view`


class Conv2d(_PatchProjection, nn.Conv2d):
    pass


class Conv3d(_PatchProjection, nn.Conv3d):
    pass


def swaps(
    is_embedding: Callable[[nn.Module, nn.Module], bool], models: tuple[type, ...], chained: tuple[type, ...] = ()
) -> list[Swap]:
    """The swaps for one library.

    Args:
        is_embedding: given a module and its parent, whether the module is a Swin's patch embedding.
        models: the classes that hold a Swin's last norm.
        chained: the classes that make a Sequential worth patching.
    """

    def in_embedding(lineage: Sequence[nn.Module]) -> bool:
        return len(lineage) > 2 and is_embedding(lineage[1], lineage[2])

    def is_outer_norm(lineage: Sequence[Any]) -> bool:
        is_last = len(lineage) > 1 and isinstance(lineage[1], models)
        return len(lineage[0].normalized_shape) == 1 and (is_last or in_embedding(lineage))

    def is_chain(module: nn.Module) -> bool:
        return isinstance(module, nn.Sequential) and any(isinstance(m, chained) or is_chain(m) for m in module)

    return [
        Swap(Conv2d, ("forward",), known=None, where=in_embedding),
        Swap(Conv3d, ("forward",), known=None, where=in_embedding),
        Swap(LayerNorm, ("forward",), known=None, where=is_outer_norm),
        Swap(Sequential, ("forward",), known=None, where=lambda lineage: is_chain(lineage[0])),
    ]


def holds(module: nn.Module, classes: tuple[type, ...]) -> bool:
    return any(isinstance(part, classes) for part in module.modules())
