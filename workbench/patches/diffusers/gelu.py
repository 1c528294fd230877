"""The first half of a block's MLP: a Linear layer and GELU's tanh form, which cuBLASLt applies in its epilogue."""

import torch
from diffusers.models import activations
from torch import Tensor

from workbench._util.torch_private import addmm_gelu_tanh
from workbench.patches.diffusers.fused import is_addmm
from workbench.patches.swap import Swap

_BLOCKS = ("FluxTransformerBlock", "QwenImageTransformerBlock", "JointTransformerBlock", "WanTransformerBlock")


class GELU(activations.GELU):
    """With a LoRA or a hook on the layer, and in training, the GELU stays a pass of its own."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, layer = hidden_states, self.proj
        if not (self.approximate == "tanh" and is_addmm(layer, x) and _has_epilogue(x)):
            return super().forward(x)
        return addmm_gelu_tanh(layer.bias, x.reshape(-1, x.shape[-1]), layer.weight.T).view(*x.shape[:-1], -1)


def _has_epilogue(x: Tensor) -> bool:
    """Its tanh is approximate, which only bf16 hides."""
    return (x.is_cuda or x.is_meta) and x.dtype == torch.bfloat16 and x.numel() > 0


SWAPS = (
    Swap(
        GELU,
        ("forward", "gelu"),
        known={"5e9bdfafb314", "e162417cd092"},
        minor=True,
        where=lambda lineage: len(lineage) > 3 and type(lineage[3]).__name__ in _BLOCKS,
    ),
)
