"""Krea-2. Its RMSNorms multiply by 1 + weight, and a sigmoid gates its attention's output."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.transformers import transformer_krea2 as stock
from torch import Tensor, nn

from jit_kernels import gated_activation
from workbench.attention.call import describe
from workbench.attention.fused_backends import fused_kernel
from workbench.patches.diffusers import fused, obstacles
from workbench.patches.fallback import falls_back
from workbench.patches.swap import Obstacle, Swap


class Krea2RMSNorm(stock.Krea2RMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return fused.rms_norm(hidden_states, self.weight, self.eps)


_NORMS = (stock.Krea2RMSNorm, Krea2RMSNorm)


def _attention_obstacle(attention: nn.Module) -> Obstacle | None:
    return obstacles.attention(attention, stock.Krea2AttnProcessor, _NORMS)


def _block_obstacle(block: nn.Module) -> Obstacle | None:
    return obstacles.rms_norms(block, ("norm1", "norm2"), _NORMS)


class Krea2SwiGLU(stock.Krea2SwiGLU):
    def forward(self, hidden_states: Tensor) -> Any:
        return self.down(gated_activation(*fused.alike(self.gate(hidden_states), self.up(hidden_states))))


class Krea2Attention(stock.Krea2Attention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        if falls_back(self, _attention_obstacle(self) or obstacles.extra_arguments(list(kwargs))):
            return super().forward(hidden_states, attention_mask, image_rotary_emb, **kwargs)
        attended = fused.attend(self, _heads(self, hidden_states, image_rotary_emb, attention_mask), attention_mask)
        gate, attended = fused.alike(self.to_gate(hidden_states), attended)
        return self.to_out[0](gated_activation(gate, attended, "sigmoid"))


def _heads(attention: Any, x: Tensor, rope: tuple[Tensor, Tensor] | None, mask: Tensor | None) -> list[Tensor]:
    qkv = [layer(x) for layer in (attention.to_q, attention.to_k, attention.to_v)]
    stream = fused.Stream.of(
        attention, obstacles.QK_NORMS, qkv, None if rope is None else fused.matrices_of_pair(*rope)
    )
    q, *kv = stream._replace(q_weight=stream.q_weight + 1, k_weight=stream.k_weight + 1).heads()
    groups = attention.num_heads // attention.num_kv_heads
    if groups == 1 or _has_grouped_query_kernel(attention.processor, [q, *kv], mask):
        return [q, *kv]
    # As `repeat_interleave`, whose kernel takes one element at a time.
    return [q, *(torch.stack([part] * groups, 3).flatten(2, 3) for part in kv)]


def _has_grouped_query_kernel(processor: Any, qkv: list[Tensor], mask: Tensor | None) -> bool:
    """Whether a fused kernel takes k and v unrepeated. With a mask, most cards would build the scores instead."""
    if qkv[0].is_meta:  # a memory plan is for any card
        return False
    if not fused.is_plain_inference(*qkv) or processor._parallel_config or (mask is not None and mask.ndim != 4):
        return False
    backend = processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
    q, k, v = (part.transpose(1, 2) for part in qkv)
    return backend == "native" and bool(fused_kernel(describe(q, k, v, mask, 0.0, None, True), [q, k, v, mask], True))


class Krea2TransformerBlock(stock.Krea2TransformerBlock):
    def forward(
        self,
        hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        if falls_back(self, _block_obstacle(self)):
            return super().forward(hidden_states, temb, image_rotary_emb, attention_mask)
        modulation = temb.unflatten(-1, (6, -1)) + self.scale_shift_table
        x = hidden_states.to(torch.promote_types(hidden_states.dtype, modulation.dtype))
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = fused.widened(modulation).unbind(-2)
        normed = fused.rms_adaln(x, _folded(scale, self.norm1), shift, self.norm1.eps)
        x, branch = fused.alike(x, self.attn(normed, attention_mask=attention_mask, image_rotary_emb=image_rotary_emb))
        x, normed = fused.add_adaln(
            x, branch, gate, _folded(mlp_scale, self.norm2), mlp_shift, self.norm2.eps, rms=True
        )
        del branch  # memory peaks in the MLP
        return fused.gated_add(*fused.alike(x, self.ff(normed)), mlp_gate)


def _folded(scale: Tensor, norm: Any) -> Tensor:
    """(1 + scale) * (1 + weight) - 1."""
    return torch.addcmul(scale + norm.weight, scale, norm.weight)


fused.register_blocks(Krea2TransformerBlock)
_ATTENTION = ("forward", "Krea2AttnProcessor.__call__", "apply_rotary_emb", "Krea2RMSNorm.forward")

SWAPS = (
    Swap(Krea2RMSNorm, ("forward",), known={"3a8bd01c3f38"}, minor=True),
    Swap(Krea2SwiGLU, ("forward",), known={"b66af9f94df7"}, minor=True),
    Swap(
        Krea2Attention,
        _ATTENTION,
        known={"0c44ad259a56", "c9efd7cc9ab9", "cdb69167722d"},
        unsupported=_attention_obstacle,
    ),
    Swap(
        Krea2TransformerBlock, ("forward", "Krea2RMSNorm.forward"), known={"c161bde8f984"}, unsupported=_block_obstacle
    ),
)
