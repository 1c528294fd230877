"""The fused steps that diffusion transformers share. They promote and broadcast as the stock code's torch ops do.

A stream is (B, N, D), and a gate, scale or shift is (B, D), (B, 1, D) or (B, N, D).
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from jit_kernels import adaln, add_adaln, gated_add, rms_adaln, rms_rope
from jit_kernels.internal import func_transforms_active, rms_rope_into
from workbench._util.torch_private import is_graph_tracing, version_of
from workbench.measure.tensors import autocast_dtype_on
from workbench.patches.fallback import is_plain_linear, is_watched

RMS_NORM_CODE = "diffusers.models.normalization:RMSNorm.forward"
_MIN_ELEMENTS_PER_MATMUL = 2**22
"""A sample of fewer does not fill a large card, so its batch stays one matrix product."""


def register_blocks(*blocks: type[nn.Module]) -> None:
    """diffusers' block-skipping caches, such as the first-block cache, look a block up by its exact class."""
    for block in blocks:
        with suppress(ValueError):  # they do not know the stock block either
            TransformerBlockRegistry.register(block, copy(TransformerBlockRegistry.get(block.__bases__[0])))


def is_plain_inference(*tensors: Tensor) -> bool:
    """Whether ops on these need neither derivatives nor to be traced by torch.compile."""
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not (trains or torch.compiler.is_compiling() or func_transforms_active())


def is_addmm(layer: Any, x: Tensor) -> bool:
    """Whether `addmm` can stand in for `layer(x)`: inference in one dtype, by a Linear with a bias and no hook."""
    if not is_plain_linear(layer) or layer.bias is None or not is_plain_inference(x, layer.weight, layer.bias):
        return False
    dtypes = {x.dtype, autocast_dtype_on(x.device.type) or x.dtype, layer.weight.dtype, layer.bias.dtype}
    return len(dtypes) == 1 and not is_watched(layer)


def modulated_norm(norm: nn.LayerNorm, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`norm(x) * (1 + scale) + shift`."""
    if x.dtype != scale.dtype or x.shape[0] != scale.shape[0]:
        x = x.to(torch.promote_types(x.dtype, scale.dtype)).expand(max(x.shape[0], scale.shape[0]), -1, -1)
    return adaln(x, _by_token(scale), _by_token(shift), norm.eps)


def add(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    """`x + gate * branch`."""
    return gated_add(*alike(x, branch, gate.dtype), _by_token(gate))


def add_and_norm(
    norm: nn.LayerNorm, x: Tensor, branch: Tensor, gate: Tensor, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    """The result of `add`, and its `modulated_norm`."""
    return add_adaln(*alike(x, branch, gate.dtype), _by_token(gate), _by_token(scale), _by_token(shift), norm.eps)


def after_attention(
    x: Tensor, attended: Tensor, norm: nn.LayerNorm, mlp: Callable[[Tensor], Tensor], modulation: Sequence[Tensor]
) -> Tensor:
    """The second half of a block, for one stream."""
    attention_gate, shift, scale, mlp_gate = modulation
    x, normed = add_and_norm(norm, x, attended, attention_gate, scale, shift)
    return add(x, mlp(normed), mlp_gate)


def alike(x: Tensor, branch: Tensor, *dtypes: torch.dtype) -> tuple[Tensor, Tensor]:
    """Both with one shape, and in a dtype that holds theirs and `dtypes`."""
    dtype = torch.promote_types(x.dtype, branch.dtype)
    for other in dtypes:
        dtype = torch.promote_types(dtype, other)
    if x.shape != branch.shape:
        x, branch = torch.broadcast_tensors(x, branch)
    return x.to(dtype), branch.to(dtype)


def widened(x: Tensor) -> Tensor:
    """For a norm's weight, which is folded into a scale or a gate without being rounded again."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """`rms_norm(x) * (1 + scale)`."""
    return rms_adaln(x, scale, scale.new_zeros(scale.shape[-1]), eps)


def clip_to_float16_range(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x


def _by_token(modulation: Tensor) -> Tensor:
    return modulation[:, None] if modulation.ndim == 2 else modulation


def rope_matrices(cos_even: Tensor, sin_even: Tensor, sin_odd: Tensor, cos_odd: Tensor) -> Tensor:
    """The 2×2 rotations for q and k of (B, N, H, D), as (1 or B, N, 1, D/2, 2, 2). Each argument is (..., N, D/2)."""
    matrices = torch.stack([cos_even, -sin_even, sin_odd, cos_odd], -1)
    return matrices.view(-1, matrices.shape[-3], 1, matrices.shape[-2], 2, 2)


def _may_be_kept(*inputs: Tensor) -> bool:
    """Whether a result for these may outlive the call. A graph must hold the ops that make it."""
    if not is_plain_inference(*inputs) or is_graph_tracing():
        return False
    return not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing())


def once_for_all_blocks(convert: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keeps the result while the tables that it was made from live unchanged. A model hands each block the same."""
    kept = WeakIdKeyDictionary()

    @wraps(convert)
    def cached(*tables: Tensor) -> Tensor:
        if not _may_be_kept(*tables) or any(table.is_inference() for table in tables):  # which have no version
            return convert(*tables)
        state = [(WeakIdRef(table), version_of(table)) for table in tables], torch.is_inference_mode_enabled()
        if tables[0] not in kept or kept[tables[0]][0] != state:
            kept[tables[0]] = state, convert(*tables)
        result: Tensor = kept[tables[0]][1]
        return result

    return cached


@once_for_all_blocks
def matrices_of_pair(cos: Tensor, sin: Tensor) -> Tensor:
    """For the cosines and sines that diffusers' `apply_rotary_emb` takes."""
    return rope_matrices(cos[:, ::2], sin[:, ::2], sin[:, 1::2], cos[:, 1::2])


@once_for_all_blocks
def matrices_of_complex(freqs: Tensor) -> Tensor:
    cos, sin = torch.view_as_real(freqs).unbind(-1)
    return rope_matrices(cos, sin, sin, cos)


def _no_rotation(q: Tensor) -> Tensor:
    if _may_be_kept(q):
        return _kept_identities(q.shape[-1], q.device, torch.is_inference_mode_enabled())
    return _identities(q.shape[-1], q.device)


def _identities(head_dim: int, device: torch.device) -> Tensor:
    return torch.eye(2, device=device).repeat(1, 1, 1, head_dim // 2, 1, 1)


@cache
def _kept_identities(head_dim: int, device: torch.device, _in_inference_mode: bool) -> Tensor:
    return _identities(head_dim, device)


class Stream(NamedTuple):
    """The projections of the image's or the text's tokens, as (B, N, H, D), and what is yet to be done to q and k."""

    q: Tensor
    k: Tensor
    v: Tensor
    matrices: Tensor
    q_weight: Tensor
    k_weight: Tensor
    eps: float

    @classmethod
    def of(cls, attention: Any, norms: tuple[str, str], qkv: Sequence[Tensor], matrices: Tensor | None) -> "Stream":
        q_norm, k_norm = getattr(attention, norms[0]), getattr(attention, norms[1])
        q, k, v = (part.unflatten(-1, (-1, q_norm.weight.shape[0])) for part in qkv)
        matrices = _no_rotation(q) if matrices is None else matrices
        return cls(q, k, v, matrices.to(q.device), q_norm.weight, k_norm.weight, q_norm.eps)

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.k, self.matrices, self.q_weight, self.k_weight

    def heads(self) -> list[Tensor]:
        """q and k after their RMSNorm and RoPE, and v."""
        return [*rms_rope(*self.operands(), self.eps), self.v]


def joint_q_and_k(first: Stream, second: Stream) -> list[Tensor]:
    """Those of two streams, one after the other. For inference, they are written straight to their places."""
    differ = first.q.dtype != second.q.dtype or first.q.shape[0] != second.q.shape[0]
    if differ or not is_plain_inference(*first.operands(), *second.operands()):
        return [torch.cat(pair, 1) for pair in zip(first.heads()[:2], second.heads()[:2], strict=True)]
    split = first.q.shape[1]
    q, k = (x.new_empty(x.shape[0], split + second.q.shape[1], *x.shape[2:]) for x in (first.q, first.k))
    rms_rope_into((q[:, :split], k[:, :split]), first.operands(), first.eps)
    rms_rope_into((q[:, split:], k[:, split:]), second.operands(), second.eps)
    return [q, k]


def attend(attention: Any, qkv: Sequence[Tensor], mask: Tensor | None, *, is_cross: bool = False) -> Tensor:
    """Attention on the back end that the user chose, which diffusers stores on the processor."""
    backend, parallel = attention.processor._attention_backend, attention.processor._parallel_config
    options = {"backend": backend, "parallel_config": None if is_cross else parallel}
    is_grouped = bool(qkv[0].shape[2] != qkv[1].shape[2])
    attended: Tensor = dispatch_attention_fn(*qkv, attn_mask=mask, enable_gqa=is_grouped, **options)
    return attended.flatten(2).to(qkv[0].dtype)


def project_out(attention: Any, attended: Tensor) -> Tensor:
    """`attended` may be some of each sample's tokens."""
    linear, *rest = attention.to_out
    if not attended.is_contiguous() and _runs_by_sample(linear, attended):
        x = _project_into(attended.new_empty(*attended.shape[:2], len(linear.weight)), linear, attended)
    else:
        x = linear(packed(attended))
    for layer in rest:
        x = layer(x)
    return x


def project_before(layer: Any, x: Tensor, rest: Tensor) -> Tensor:
    """`cat([layer(x), rest], 1)`. For inference, the layer's result is written straight to its place."""
    if not (_runs_by_sample(layer, x) and is_plain_inference(rest) and (len(x), x.dtype) == (len(rest), rest.dtype)):
        return torch.cat([layer(x), rest], 1)
    joint = x.new_empty(len(x), x.shape[1] + rest.shape[1], len(layer.weight))
    _project_into(joint[:, : x.shape[1]], layer, x)
    joint[:, x.shape[1] :] = rest
    return joint


def _runs_by_sample(layer: Any, x: Tensor) -> bool:
    return is_addmm(layer, x) and x.shape[1:].numel() >= _MIN_ELEMENTS_PER_MATMUL


def _project_into(out: Tensor, layer: nn.Linear, x: Tensor) -> Tensor:
    """A slice of a batch's tokens is a matrix only sample by sample."""
    for sample, sample_out in zip(x, out, strict=True):
        torch.addmm(layer.bias, sample, layer.weight.T, out=sample_out)
    return out


def packed(x: Tensor) -> Tensor:
    """Contiguous, or a Linear layer would add its bias separately."""
    if not x.is_contiguous() and is_plain_inference(x) and x[0].is_contiguous():
        return torch.stack(x.unbind())  # twice as fast as torch's strided copy
    return x.contiguous()


def attend_jointly(attention: Any, text: Stream, image: Stream, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention over the text and image tokens together. Returns the image's output, then the text's."""
    attended = attend(attention, [*joint_q_and_k(text, image), torch.cat([text.v, image.v], 1)], mask)
    text_out, image_out = attended.split([text.q.shape[1], image.q.shape[1]], 1)
    return project_out(attention, image_out), attention.to_add_out(packed(text_out))
