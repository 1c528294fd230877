"""transformers' Swin and Swinv2. Their modules take (batch, tokens, channels), and the map's size beside it."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.models.swin import modeling_swin as v1
from transformers.models.swinv2 import modeling_swinv2 as v2

from jit_kernels import cdiv
from workbench.patches import transformers as exact
from workbench.patches.fallback import is_plain_linear
from workbench.patches.fused_swin import obstacles, torch_layers
from workbench.patches.fused_swin.block import (
    Affine,
    Attention,
    FusedMerging,
    FusedMergingV2,
    Layer,
    continuous_bias,
    on_tokens,
    relative_bias,
    run_block,
)
from workbench.patches.fused_swin.chain import Fused, can_chain, runs_exact_path
from workbench.patches.fused_swin.stream import Stream
from workbench.patches.swap import Obstacle, Swap
from workbench.patches.windows import MASKED_SCORE, cosine_scale

Size = tuple[int, int]

_NORMS = dict.fromkeys(("layernorm_before", "layernorm_after"), obstacles.layer_norm)
_RETURNS_WEIGHTS = Obstacle("the call asks for the attention weights", "Leave out output_attentions, if you can.")


class SwinLayer(Fused, exact.SwinLayer):
    fused_layers: ClassVar = {
        "attention": obstacles.attention_of(v1.SwinAttention),
        **{f"attention.{name}_proj": obstacles.linear for name in "qkvo"},
        "attention.relative_position_bias": obstacles.one_of(v1.SwinRelativePositionBias),
        "dropout": obstacles.dropout,
        "drop_path": obstacles.one_of(nn.Identity, v1.SwinDropPath),
        **_NORMS,
    }
    fused_methods = ("get_attn_mask",)

    def fusion_obstacle(self: Any) -> Obstacle | None:
        if obstacle := super().fusion_obstacle():
            return obstacle
        attention = self.attention
        if (name := attention.config._attn_implementation) not in ("sdpa", "eager", None):
            return Obstacle(f"its attention implementation is {name}", 'Call set_attn_implementation("sdpa").')
        return obstacles.size_obstacle((self.window_size,) * 2, attention.head_dim)

    def forward(  # type: ignore[override]
        self: Any, hidden_states: Tensor, input_dimensions: Size, always_partition: bool = False, **kwargs: Any
    ) -> Any:
        wants_weights = kwargs.get("output_attentions", self.attention.config.output_attentions)
        if runs_exact_path(_RETURNS_WEIGHTS if wants_weights else self.fusion_obstacle()):
            return exact.SwinLayer.forward(self, hidden_states, input_dimensions, always_partition, **kwargs)
        if not always_partition:
            self.set_shift_and_window_size(input_dimensions)
        return _as_tokens(self.run_fused(_as_stream(hidden_states, input_dimensions))), None

    def run_fused(self: Any, stream: Stream) -> Stream:
        layer, window = self.attention, (self.window_size,) * 2
        positions = layer.relative_position_bias
        attention = Attention(
            _joined(layer.q_proj, layer.k_proj, layer.v_proj),
            layer.o_proj,
            window,
            (self.shift_size,) * 2,
            relative_bias(
                positions.relative_position_bias_table, positions.relative_position_index, positions.window_size
            ),
            layer.scaling,
            cosine=False,
            pad_first=True,
            dropout=obstacles.dropout_probability(self.dropout),
        )
        branches = attention, on_tokens(lambda x: self.dropout(self.mlp(x)))
        norms = self.layernorm_before, self.layernorm_after
        return run_block(stream, branches, norms, (self.drop_path, None), post_norm=False)


class Swinv2Layer(Fused, exact.Swinv2Layer):
    fused_layers: ClassVar = {
        "attention": obstacles.one_of(v2.Swinv2Attention),
        "attention.self": obstacles.one_of(v2.Swinv2SelfAttention),
        **{f"attention.self.{name}": obstacles.linear for name in ("query", "key", "value")},
        "attention.self.dropout": obstacles.attention_dropout,
        "attention.output": obstacles.one_of(v2.Swinv2SelfOutput),
        "attention.output.dense": obstacles.linear,
        "attention.output.dropout": obstacles.dropout,
        "drop_path": obstacles.one_of(nn.Identity, v2.Swinv2DropPath),
        **_NORMS,
    }

    def fusion_obstacle(self: Any) -> Obstacle | None:
        return super().fusion_obstacle() or obstacles.size_obstacle(
            (self.window_size,) * 2, self.attention.self.attention_head_size
        )

    def forward(  # type: ignore[override]
        self: Any, hidden_states: Tensor, input_dimensions: Size, output_attentions: bool | None = False
    ) -> Any:
        if runs_exact_path(_RETURNS_WEIGHTS if output_attentions else self.fusion_obstacle()):
            return exact.Swinv2Layer.forward(self, hidden_states, input_dimensions, output_attentions)
        return (_as_tokens(self.run_fused(_as_stream(hidden_states, input_dimensions))),)

    def run_fused(self: Any, stream: Stream) -> Stream:
        layer, output, window = self.attention.self, self.attention.output, (self.window_size,) * 2
        attention = Attention(
            _joined(layer.query, layer.key, layer.value),
            output.dense,
            window,
            (self.shift_size,) * 2,
            continuous_bias(
                layer.continuous_position_bias_mlp, layer.relative_coords_table, layer.relative_position_index, window
            ),
            cosine_scale(layer.logit_scale).flatten(),
            cosine=True,
            pad_first=True,
            dropout=obstacles.dropout_probability(output.dropout),
            masked_score=2 * MASKED_SCORE,  # it adds the mask twice, which shows at a large logit scale
        )
        branches = attention, on_tokens(lambda x: self.output(self.intermediate(x)))
        norms = self.layernorm_before, self.layernorm_after
        return run_block(stream, branches, norms, (self.drop_path,) * 2, post_norm=True)


def _joined(*layers: nn.Linear) -> Layer:
    """One qkv layer from three. Joining their weights copies far less than joining their outputs."""
    if not all(is_plain_linear(layer) for layer in layers):
        return lambda x: torch.cat([layer(x) for layer in layers], -1)
    weight, biases = torch.cat([layer.weight for layer in layers]), [layer.bias for layer in layers]
    if all(bias is None for bias in biases):
        return Affine(weight, None)
    return Affine(weight, torch.cat([weight.new_zeros(len(weight) // 3) if b is None else b for b in biases]))


class _Merging(Fused):
    def forward(self: Any, input_feature: Tensor, input_dimensions: Size) -> Any:  # type: ignore[override]
        if runs_exact_path(self.fusion_obstacle()):
            return super(Fused, self).forward(input_feature, input_dimensions)
        return _as_tokens(self.run_fused(_as_stream(input_feature, input_dimensions)))


class SwinPatchMerging(_Merging, FusedMerging, v1.SwinPatchMerging):
    pass


class Swinv2PatchMerging(_Merging, FusedMergingV2, v2.Swinv2PatchMerging):
    pass


class SwinStage(v1.SwinStage):
    def forward(
        self: Any,
        hidden_states: Tensor,
        input_dimensions: Size,
        always_partition: bool = False,
        output_hidden_states_before_downsampling: bool = False,
        **kwargs: Any,
    ) -> Any:
        early = output_hidden_states_before_downsampling
        if kwargs.get("output_attentions", self.config.output_attentions) or not _can_chain_layers(self):
            return super().forward(hidden_states, input_dimensions, always_partition, early, **kwargs)
        stream = _as_stream(hidden_states, input_dimensions)
        for layer in self.blocks:
            if not always_partition:
                layer.set_shift_and_window_size(input_dimensions)
            stream = layer.run_fused(stream)
        if not early and can_chain(self.downsample):
            before, after = None, _as_tokens(self.downsample.run_fused(stream))
        else:
            before = _as_tokens(stream)
            after = before if self.downsample is None else self.downsample(before, input_dimensions)
        return after, self.get_reshaped_hidden_states(after, before, *input_dimensions, early), None


class Swinv2Stage(v2.Swinv2Stage):
    def forward(
        self: Any, hidden_states: Tensor, input_dimensions: Size, output_attentions: bool | None = False
    ) -> Any:
        if output_attentions or not _can_chain_layers(self):
            return super().forward(hidden_states, input_dimensions, output_attentions)
        stream = _as_stream(hidden_states, input_dimensions)
        for layer in self.blocks:
            stream = layer.run_fused(stream)
        before, (height, width) = _as_tokens(stream), input_dimensions
        if self.downsample is None:
            return before, before, (height, width, height, width)
        return self.downsample(before, input_dimensions), before, (height, width, cdiv(height, 2), cdiv(width, 2))


def _can_chain_layers(stage: Any) -> bool:
    """If not, transformers' code calls each layer, which is fused within itself."""
    return all(
        can_chain(layer) and not (layer.training and getattr(layer, "gradient_checkpointing", False))
        for layer in stage.blocks
    )


def _as_stream(tokens: Tensor, size: Size) -> Stream:
    return Stream(tokens.unflatten(1, size))


def _as_tokens(stream: Stream) -> Tensor:
    return stream.total().flatten(1, 2)


_EMBEDDINGS = (v1.SwinEmbeddings, v1.SwinPatchEmbeddings, v2.Swinv2Embeddings, v2.Swinv2PatchEmbeddings)


_LAYER = ("forward", "maybe_pad", "get_attn_mask", "window_partition", "window_reverse")
_V1_LAYER = (*_LAYER, "cyclic_shift", "SwinAttention.forward", "SwinRelativePositionBias.forward")
_V2_LAYER = (*_LAYER, "Swinv2Attention.forward", "Swinv2SelfAttention.forward", "Swinv2SelfOutput.forward")

SWAPS = (
    Swap(SwinLayer, _V1_LAYER, known={"fa09ee55a14a", "bd92b6be8a17"}),
    Swap(Swinv2Layer, _V2_LAYER, known={"bd419e3d7ec2", "479b0fc72c99", "f3715d8ea0fb"}),
    Swap(SwinPatchMerging, ("forward", "maybe_pad"), known={"8a31ea5bfc9f"}),
    Swap(Swinv2PatchMerging, ("forward", "maybe_pad"), known={"91e053d73425"}),
    Swap(SwinStage, ("forward", "get_reshaped_hidden_states"), known={"5cac9b81c1f3"}),
    Swap(Swinv2Stage, ("forward",), known={"ccf3f8769938"}),
    *torch_layers.swaps(lambda module, _: isinstance(module, _EMBEDDINGS), models=(v1.SwinModel, v2.Swinv2Model)),
)
