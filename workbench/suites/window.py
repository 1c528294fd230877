"""Benchmarks the window kernels on Swin-T's first three stages."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

import jit_kernels as jk
from jit_kernels.internal import window_reference
from workbench.measure.bench import bench
from workbench.measure.machine import default_device
from workbench.measure.tensors import DTYPES
from workbench.measure.timings import Benchmark
from workbench.suites.case import rounds_on
from workbench.suites.peers import peers

STAGES = ((56, 96), (28, 192), (14, 384))  # side of the map, channels
WINDOW, SHIFT = (7, 7), (3, 3)


def benchmarks(batch: int | None = None) -> Iterator[Benchmark]:
    """Benchmarks window partition and merge, forward and backward. A CPU runs only fp32.

    `batch` is the number of images: by default 192, or 4 on a CPU.
    """
    device = default_device()
    on_cpu = device.type == "cpu"
    batch = batch or (4 if on_cpu else 192)
    for op, (side, channels), dtype in product(("partition", "merge"), STAGES, ["fp32"] if on_cpu else DTYPES):
        size = (side, side)
        if op == "partition":
            shape = (batch, *size, channels)
            eager = partial(window_reference.partition, window=WINDOW, shift=SHIFT, pad_first=True)
            fused = partial(jk.window_partition, window=WINDOW, shift=SHIFT)
        else:
            shape = (batch * (side // WINDOW[0]) ** 2, *WINDOW, channels)
            eager = partial(window_reference.merge, size=size, shift=SHIFT, pad_first=True)
            fused = partial(jk.window_merge, size=size, shift=SHIFT)
        for direction, backward in (("forward", False), ("backward", True)):
            yield bench(
                peers(eager) | {"jit_kernels": fused},
                partial(torch.randn, shape, dtype=DTYPES[dtype], device=device, requires_grad=backward),
                reference=eager,
                ulps=0,
                backward=backward,
                rounds=rounds_on(device),
                title=f"{op} {direction}, {batch}×{side}×{side}×{channels} {dtype}",
            )
