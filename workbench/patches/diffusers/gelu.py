"""The first half of a block's MLP: a Linear layer and GELU's tanh form, which cuBLASLt applies in its epilogue."""

import torch
from diffusers.models import activations
from torch import Tensor

from workbench._util.torch_private import addmm_gelu_tanh
from workbench.measure.tensors import autocast_dtype_on
from workbench.patches.diffusers.fused import is_plain_inference
from workbench.patches.fallback import has_global_hook, has_hook, is_plain_linear
from workbench.patches.swap import Swap

_BLOCKS = ("FluxTransformerBlock", "QwenImageTransformerBlock", "JointTransformerBlock", "WanTransformerBlock")


class GELU(activations.GELU):
    """With a LoRA or a hook on the layer, and in training, the GELU stays a pass of its own."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, layer = hidden_states, self.proj
        is_usual = self.approximate == "tanh" and is_plain_linear(layer) and layer.bias is not None
        if not is_usual or has_hook(layer) or has_global_hook() or not _has_epilogue(x, layer.weight, layer.bias):
            return super().forward(x)
        return addmm_gelu_tanh(layer.bias, x.reshape(-1, x.shape[-1]), layer.weight.T).view(*x.shape[:-1], -1)


def _has_epilogue(x: Tensor, *weights: Tensor) -> bool:
    """Its tanh is approximate, which only bf16 hides."""
    if not is_plain_inference(x, *weights) or not (x.is_cuda or x.is_meta) or not x.numel():
        return False
    return {autocast_dtype_on(x.device.type) or x.dtype, x.dtype, *(each.dtype for each in weights)} == {torch.bfloat16}


SWAPS = (
    Swap(
        GELU,
        ("forward", "gelu"),
        known={"5e9bdfafb314", "e162417cd092"},
        minor=True,
        where=lambda lineage: len(lineage) > 3 and type(lineage[3]).__name__ in _BLOCKS,
    ),
)
