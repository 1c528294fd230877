"""FLUX.1's transformer."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux
from torch import Tensor, nn

from jit_kernels import gated_activation
from workbench.patches.diffusers import fused, obstacles
from workbench.patches.diffusers.obstacles import QK_NORMS, TEXT_QK_NORMS
from workbench.patches.fallback import falls_back
from workbench.patches.swap import Obstacle, Swap

Rope = tuple[Tensor, Tensor]


def _attention_obstacle(attention: nn.Module) -> Obstacle | None:
    return obstacles.attention(attention, transformer_flux.FluxAttnProcessor)


def call_obstacle(attention: Any, text: Tensor | None, rope: object, extra: dict[str, Any]) -> Obstacle | None:
    rest = obstacles.NO_ROPE if rope is None else obstacles.extra_arguments(list(extra))
    return obstacles.streams(attention, text) or rest


def _block_obstacle(block: nn.Module) -> Obstacle | None:
    return obstacles.layer_norms(block, ("norm2", "norm2_context"))


def _single_block_obstacle(block: Any) -> Obstacle | None:
    is_usual = type(block.act_mlp) is nn.GELU and block.act_mlp.approximate == "tanh"
    return obstacles.layer(block, "act_mlp", is_usual, "GELU in its tanh form")


def attend_to_both(attention: Any, projections: Sequence[Tensor], rope: Rope, mask: Tensor | None) -> Rope:
    """`projections` are the image's q, k and v, and then the text's."""
    matrices, text_length = fused.matrices_of_pair(*rope), projections[3].shape[1]
    text = fused.Stream.of(attention, TEXT_QK_NORMS, projections[3:], matrices[:, :text_length])
    image = fused.Stream.of(attention, QK_NORMS, projections[:3], matrices[:, text_length:])
    return fused.attend_jointly(attention, text, image, mask)


def attend_to_one(attention: Any, qkv: Sequence[Tensor], rope: Rope, mask: Tensor | None) -> Tensor:
    heads = fused.Stream.of(attention, QK_NORMS, qkv, fused.matrices_of_pair(*rope)).heads()
    return fused.attend(attention, heads, mask)


class FluxAttention(transformer_flux.FluxAttention):
    """Reimplements the stock processor. The processor object stays, since diffusers stores settings on it."""

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rope | None = None,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, ...]:
        obstacle = _attention_obstacle(self) or call_obstacle(self, encoder_hidden_states, image_rotary_emb, kwargs)
        if falls_back(self, obstacle):
            return super().forward(hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb, **kwargs)
        assert image_rotary_emb is not None
        projections = transformer_flux._get_qkv_projections(self, hidden_states, encoder_hidden_states)
        if encoder_hidden_states is None:
            return attend_to_one(self, projections[:3], image_rotary_emb, attention_mask)
        return attend_to_both(self, projections, image_rotary_emb, attention_mask)


class FluxTransformerBlock(transformer_flux.FluxTransformerBlock):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Rope | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        if falls_back(self, _block_obstacle(self)):
            return super().forward(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)
        image, *image_modulation = self.norm1(hidden_states, emb=temb)
        text, *text_modulation = self.norm1_context(encoder_hidden_states, emb=temb)
        image, text, *ip_adapter = self.attn(
            hidden_states=image,
            encoder_hidden_states=text,
            image_rotary_emb=image_rotary_emb,
            **(joint_attention_kwargs or {}),
        )
        image = fused.after_attention(hidden_states, image, self.norm2, self.ff, image_modulation)
        text = fused.after_attention(encoder_hidden_states, text, self.norm2_context, self.ff_context, text_modulation)
        return fused.clip_to_float16_range(text), image + ip_adapter[0] if ip_adapter else image


class FluxSingleTransformerBlock(transformer_flux.FluxSingleTransformerBlock):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Rope | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        if falls_back(self, _single_block_obstacle(self)):
            return super().forward(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)
        x, text_length = torch.cat([encoder_hidden_states, hidden_states], 1), encoder_hidden_states.shape[1]
        normed, gate = self.norm(x, emb=temb)
        attended = self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
        hidden = self.proj_mlp(normed)
        hidden = gated_activation(hidden, None, "gelu_tanh", prefix=attended.to(hidden.dtype))
        x = fused.clip_to_float16_range(fused.add(x, self.proj_out(hidden), gate))
        return x[:, :text_length], x[:, text_length:]


fused.register_blocks(FluxTransformerBlock, FluxSingleTransformerBlock)
_PROCESSOR_FUNCTIONS = ("forward", "FluxAttnProcessor.__call__", "apply_rotary_emb")

SWAPS = (
    Swap(
        FluxAttention,
        _PROCESSOR_FUNCTIONS,
        known={"3100748b4489", "5b4d41389877", "a6acbc9d75af"},
        unsupported=_attention_obstacle,
    ),
    Swap(FluxTransformerBlock, ("forward",), known={"85cd7ce98bb3"}, unsupported=_block_obstacle),
    Swap(FluxSingleTransformerBlock, ("forward",), known={"0b116839d642"}, unsupported=_single_block_obstacle),
)
