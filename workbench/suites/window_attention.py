"""Benchmarks window attention on Swin-T's first three stages, and on the first stage of Swins with larger windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention

import jit_kernels as jk
from jit_kernels.internal import window_reference
from workbench.measure.bench import bench
from workbench.measure.machine import default_device
from workbench.measure.timings import Benchmark
from workbench.patches.windows import shift_mask
from workbench.suites.case import rounds_on
from workbench.suites.peers import peers

HEAD_DIM = 32
COSINE_SCALE = 10.0  # where Swin V2's logit scale starts
RELATIVE_ERROR = 2**-5
"""The check's tolerance. The peers round every score to bf16, and must pass too; our kernels' tests are tighter."""


@dataclass(frozen=True)
class Layer:
    """The attention of one shifted block, between its qkv layer and its projection."""

    model: str
    batch: int
    size: tuple[int, ...]
    window: tuple[int, ...]
    heads: int
    cosine: bool = False

    @property
    def shift(self) -> tuple[int, ...]:
        return tuple(width // 2 for width in self.window)

    @property
    def scale(self) -> float:
        return COSINE_SCALE if self.cosine else HEAD_DIM**-0.5

    def measure(self, backward: bool = False, batch: int | None = None) -> Benchmark:
        """Benchmarks the kernel against eager PyTorch, its SDPA and torch.compile, in bf16; on a CPU, in fp32."""
        device, batch, tokens = default_device(), batch or self.batch, math.prod(self.window)
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        shapes = [(batch, *self.size, 3, self.heads, HEAD_DIM), (self.heads, tokens, tokens)]
        mask = shift_mask(torch.empty(1, *self.size, 0, dtype=dtype, device=device), self.window, self.shift)
        assert mask is not None

        def inputs() -> tuple[Tensor, ...]:
            return tuple(torch.randn(shape, dtype=dtype, device=device, requires_grad=backward) for shape in shapes)

        def eager(qkv: Tensor, bias: Tensor) -> Tensor:
            q, k, v = self._split(qkv)
            scores = ((q * self.scale) @ k.mT + bias).unflatten(0, (batch, -1)) + mask[:, None]
            return self._merge(scores.flatten(0, 1).softmax(-1) @ v)

        def sdpa(qkv: Tensor, bias: Tensor) -> Tensor:
            both = (bias + mask[:, None]).repeat(batch, 1, 1, 1)
            return self._merge(scaled_dot_product_attention(*self._split(qkv), both, scale=self.scale))

        def fused(qkv: Tensor, bias: Tensor) -> Tensor:
            return jk.window_attention(qkv, self.window, self.shift, bias=bias, scale=self.scale, cosine=self.cosine)

        # Forward: q, k and v in, and the result out. Backward: those and the result's gradient in, three gradients out.
        maps = 7 if backward else 4
        return bench(
            peers(eager) | {"SDPA": sdpa, "jit_kernels": fused},
            inputs,
            reference=eager,
            ulps=math.inf,
            relative=RELATIVE_ERROR,
            backward=backward,
            rounds=rounds_on(default_device()),
            nbytes=maps * math.prod(shapes[0]) // 3 * dtype.itemsize,
            title=f"{self.model}, {'×'.join(map(str, (batch, *self.size)))}, {self.heads} heads"
            + ", backward" * backward,
        )

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        windows = window_reference.partition(qkv.flatten(-3), self.window, self.shift, pad_first=True)
        q, k, v = windows.flatten(1, -2).unflatten(-1, (3, self.heads, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return (normalize(q, dim=-1), normalize(k, dim=-1), v) if self.cosine else (q, k, v)

    def _merge(self, out: Tensor) -> Tensor:
        windows = out.transpose(1, 2).flatten(2).unflatten(1, self.window)
        return window_reference.merge(windows, self.size, self.shift, pad_first=True)


SWIN_T = tuple(Layer("Swin-T", 192, (side, side), (7, 7), heads) for side, heads in ((56, 3), (28, 6), (14, 12)))
LARGE_WINDOWS = (
    Layer("Swin-B 12×12", 32, (96, 96), (12, 12), 4),
    Layer("SwinV2-T 16×16", 64, (64, 64), (16, 16), 3, cosine=True),
    Layer("Video Swin-T", 4, (16, 56, 56), (8, 7, 7), 3),
)


def benchmarks() -> Iterator[Benchmark]:
    """Benchmarks every layer, forward and backward. A CPU gets one image of Swin-T's."""
    on_cpu = default_device().type == "cpu"
    for layer in SWIN_T if on_cpu else (*SWIN_T, *LARGE_WINDOWS):
        for backward in (False, True):
            yield layer.measure(backward, batch=1 if on_cpu else None)
