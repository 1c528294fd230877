"""FLUX's two kinds of block at their real size, with random weights: stock, compiled and patched."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.measure import Benchmark, default_device
from workbench.measure.benchmark import bench
from workbench.patches import patch
from workbench.suites.peers import peers

__all__: list[str] = []


def flux_blocks(side: int, words: int, heads: int = 24) -> Iterator[Benchmark]:
    """For an image of side × side tokens. In bfloat16, and on a CPU in float32."""
    from diffusers.models.transformers import transformer_flux as flux

    device, width = default_device(), heads * 128
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    pixels = torch.cartesian_prod(torch.zeros(1), torch.arange(float(side)), torch.arange(float(side)))
    turns = flux.FluxPosEmbed(10000, [16, 56, 56])(torch.cat([torch.zeros(words, 3), pixels]).to(device))

    def inputs() -> list[Tensor]:
        shapes = (side * side, width), (words, width), (width,)
        return [torch.randn(1, *shape, dtype=dtype, device=device) for shape in shapes]

    for kind, cls in {"Double": flux.FluxTransformerBlock, "Single": flux.FluxSingleTransformerBlock}.items():
        with device:
            stock = cls(width, heads, 128).to(dtype)
        patch(patched := copy.deepcopy(stock))
        for task, run in {"inference": _infer, "training step": _train}.items():
            yield bench(
                {name: partial(run, block, turns) for name, block in (peers(stock) | {"wb.patch": patched}).items()},
                inputs,
                ulps=None if device.type == "cpu" else 16,  # each rounds in its own places
                ceiling=False,
                title=f"{kind} FLUX block, {side * side + words} tokens, {task}",
            )


@torch.no_grad()
def _infer(block: Any, turns: Any, *inputs: Tensor) -> Any:
    return block(*inputs, turns)


def _train(block: Any, turns: Any, *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = block(*leaves, turns)
    torch.autograd.grad(results, [*leaves, *block.parameters()], [inputs[1], inputs[0]])
    return [result.detach() for result in results]
