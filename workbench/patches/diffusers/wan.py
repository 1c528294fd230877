"""Wan 2.1 and 2.2. The modulation is fp32 and may differ by token, and q and k are normalised across all heads."""

from typing import Any

from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from jit_kernels import apply_rope1
from workbench.patches.diffusers import fused, obstacles
from workbench.patches.fallback import falls_back
from workbench.patches.swap import Obstacle, Swap

_TEXT_TOKENS = 512  # an image prompt's come before them


def _attention_obstacle(attention: nn.Module) -> Obstacle | None:
    norms = obstacles.QK_NORMS if attention.add_k_proj is None else (*obstacles.QK_NORMS, "norm_added_k")
    return obstacles.custom_processor(attention, stock.WanAttnProcessor) or obstacles.rms_norms(attention, norms)


def _block_obstacle(block: nn.Module) -> Obstacle | None:
    if type(block.norm2) is nn.Identity:
        cross = obstacles.layer(block, "norm2", True, "Identity")
    else:
        cross = obstacles.layer_norms(block, ("norm2",), affine=True)
    return obstacles.layer_norms(block, ("norm1", "norm3")) or cross


class WanAttention(stock.WanAttention):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        text: Any = encoder_hidden_states
        if falls_back(self, _attention_obstacle(self) or obstacles.extra_arguments(list(kwargs))):
            return super().forward(hidden_states, text, attention_mask, rotary_emb, **kwargs)
        image = None
        if self.add_k_proj is not None:
            split = text.shape[1] - _TEXT_TOKENS
            image, text = text[:, :split], text[:, split:]
        q, k, v = stock._get_qkv_projections(self, hidden_states, text)
        q = _heads(self, q, self.norm_q)  # one at a time, since each is 0.7 GiB in a clip of 720p
        k = _heads(self, k, self.norm_k)
        if rotary_emb is not None:
            matrices = _matrices(*rotary_emb).to(fused.widened(q[:0]).dtype)
            q = apply_rope1(q, matrices)
            k = apply_rope1(k, matrices)
        attended = fused.attend(self, (q, k, _heads(self, v)), attention_mask, is_cross=text is not None)
        if image is not None:
            k, v = stock._get_added_kv_projections(self, image)
            image_qkv = q, _heads(self, k, self.norm_added_k), _heads(self, v)
            attended = attended + fused.attend(self, image_qkv, None, is_cross=True)
        del q, k, v
        return fused.project_out(self, attended)


@fused.once_for_all_blocks
def _matrices(cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[:, :, 0, ::2], sin[:, :, 0, 1::2]
    return fused.rope_matrices(cos, sin, sin, cos)


def _heads(attention: Any, x: Tensor, norm: Any = None) -> Any:
    if norm is not None:
        x = fused.rms_norm(x, fused.widened(norm.weight) - 1, norm.eps)
    return x.unflatten(2, (attention.heads, -1))


class WanTransformerBlock(stock.WanTransformerBlock):
    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> Tensor:
        x = hidden_states
        if falls_back(self, _block_obstacle(self)):
            return super().forward(x, encoder_hidden_states, temb, rotary_emb)
        modulation = self.scale_shift_table + (temb if temb.ndim == 4 else temb[:, None]).float()
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.unbind(2)
        x = x.expand(max(len(x), len(modulation)), -1, -1)

        branch = self.attn1(fused.adaln(x, scale, shift, self.norm1.eps), None, None, rotary_emb).to(x.dtype)
        if type(self.norm2) is nn.Identity:
            x = normed = fused.gated_add(x, branch, gate)
        else:
            weight, bias = fused.widened(self.norm2.weight), self.norm2.bias
            x, normed = fused.add_adaln(x, branch, gate, weight - 1, bias, self.norm2.eps)
        del branch
        x, branch = fused.alike(x, self.attn2(normed, encoder_hidden_states, None, None))
        x, normed = fused.add_adaln(x, branch, gate.new_ones(x.shape[-1]), mlp_scale, mlp_shift, self.norm3.eps)
        del branch
        return fused.gated_add(x, self.ffn(normed).to(x.dtype), mlp_gate)


fused.register_blocks(WanTransformerBlock)

SWAPS = (
    Swap(
        WanAttention, ("forward", "WanAttnProcessor.__call__"), known={"b1eac4c2c6b6"}, unsupported=_attention_obstacle
    ),
    Swap(
        WanTransformerBlock, ("forward", "FP32LayerNorm.forward"), known={"e960c87b8144"}, unsupported=_block_obstacle
    ),
)
