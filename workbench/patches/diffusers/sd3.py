"""Stable Diffusion 3 and 3.5. They have no RoPE, and the image's tokens come before the text's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from diffusers.models import attention as stock
from diffusers.models import attention_processor
from torch import Tensor, nn

from workbench.patches.diffusers import fused, obstacles
from workbench.patches.diffusers.obstacles import QK_NORMS, TEXT_QK_NORMS
from workbench.patches.fallback import falls_back
from workbench.patches.swap import Obstacle, Swap


def _has_norms_to_fuse(lineage: Sequence[Any]) -> bool:
    return len(lineage) > 1 and isinstance(lineage[1], stock.JointTransformerBlock) and lineage[0].norm_q is not None


def _attention_obstacle(attention: nn.Module) -> Obstacle | None:
    return obstacles.attention(attention, attention_processor.JointAttnProcessor2_0)


def _block_obstacle(block: nn.Module) -> Obstacle | None:
    return obstacles.layer_norms(block, ("norm2",) if block.context_pre_only else ("norm2", "norm2_context"))


class Attention(attention_processor.Attention):
    """Reimplements the stock processor, which ignores the mask and the choice of attention back end."""

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **cross_attention_kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        image, text = hidden_states, encoder_hidden_states
        call = obstacles.streams(self, text) or obstacles.extra_arguments(list(cross_attention_kwargs))
        if falls_back(self, _attention_obstacle(self) or call):
            return super().forward(image, text, attention_mask, **cross_attention_kwargs)
        if text is None:
            qkv = [layer(image) for layer in (self.to_q, self.to_k, self.to_v)]
            return fused.project_out(self, _attend(fused.Stream.of(self, QK_NORMS, qkv, None).heads()))
        image, text = _attend(_joint_heads(self, image, text)).split([image.shape[1], text.shape[1]], 1)
        text = fused.packed(text)  # a view would keep the image's tokens alive
        return fused.project_out(self, image), text if self.context_pre_only else self.to_add_out(text)


def _joint_heads(attention: Any, image: Tensor, text: Tensor) -> list[Tensor]:
    v = fused.project_before(attention.to_v, image, attention.add_v_proj(text))
    image_v, text_v = v.split([image.shape[1], text.shape[1]], 1)
    image_qkv = attention.to_q(image), attention.to_k(image), image_v
    text_qkv = attention.add_q_proj(text), attention.add_k_proj(text), text_v
    first = fused.Stream.of(attention, QK_NORMS, image_qkv, None)
    q, k = fused.joint_q_and_k(first, fused.Stream.of(attention, TEXT_QK_NORMS, text_qkv, first.matrices))
    return [q, k, v.view_as(k)]


def _attend(qkv: Sequence[Tensor]) -> Tensor:
    q, k, v = (part.transpose(1, 2) for part in qkv)
    return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).to(q.dtype)


class JointTransformerBlock(stock.JointTransformerBlock):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        image, text, options = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
        if falls_back(self, _block_obstacle(self)):
            return super().forward(image, text, temb, joint_attention_kwargs)
        normed, gate, shift, scale, mlp_gate, *second = self.norm1(image, emb=temb)
        text_normed, *text_modulation = (
            [self.norm1_context(text, temb)] if self.context_pre_only else self.norm1_context(text, emb=temb)
        )
        attended, text_attended = self.attn(hidden_states=normed, encoder_hidden_states=text_normed, **options)
        if self.use_dual_attention:
            image = fused.add(image, attended, gate)
            attended, gate = self.attn2(hidden_states=second[0], **options), second[1]
        del normed, text_normed, second  # memory peaks in the MLP
        mlp = partial(_feed_forward, self, self.ff)
        image = fused.after_attention(image, attended, self.norm2, mlp, (gate, shift, scale, mlp_gate))
        if self.context_pre_only:
            return None, image
        mlp = partial(_feed_forward, self, self.ff_context)
        return fused.after_attention(text, text_attended, self.norm2_context, mlp, text_modulation), image


def _feed_forward(block: Any, mlp: nn.Module, x: Tensor) -> Any:
    if block._chunk_size is None:
        return mlp(x)
    return stock._chunked_feed_forward(mlp, x, block._chunk_dim, block._chunk_size)


fused.register_blocks(JointTransformerBlock)
_PROCESSOR_FUNCTIONS = ("forward", "JointAttnProcessor2_0.__call__", fused.RMS_NORM_CODE)

SWAPS = (
    Swap(
        Attention,
        _PROCESSOR_FUNCTIONS,
        known={"232a4eb7ae43", "5373b4de641a"},
        unsupported=_attention_obstacle,
        where=_has_norms_to_fuse,
    ),
    Swap(JointTransformerBlock, ("forward",), known={"f5a65c7e2aaa"}, unsupported=_block_obstacle),
)
