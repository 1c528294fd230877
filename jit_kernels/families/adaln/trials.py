"""Small inputs that between them launch every adaLN kernel."""

from collections.abc import Iterator
from itertools import product

import torch

from jit_kernels.families.adaln import launch, reference
from jit_kernels.families.adaln.plan import MOST_THREADS, PACK, PACKS, plan_backward, plan_forward
from jit_kernels.families.operands import facts
from jit_kernels.families.rows import SCALARS
from jit_kernels.families.selftest import Trial, noise, tolerance
from jit_kernels.toolchain.interface import Toolchain

__all__: list[str] = []

_EPS = 1e-6


def trials(toolchain: Toolchain, device: torch.device) -> Iterator[Trial]:
    # An odd width, and one just past what each smaller number of packs can hold.
    widths = [77, 1160, *(packs * PACK * MOST_THREADS + PACK for packs in PACKS["forward"][:-1])]
    for number, (dtype, width) in enumerate(product(SCALARS, widths)):
        x, dy = noise((2, 2, 3, width), dtype, number)
        scale, shift = noise((2, 2, 1, width), list(SCALARS)[number % 2], -number - 1)
        centred = number % 4 < 2
        *inputs, incoming = (tensor.to(device, copy=True) for tensor in (x, scale, shift, dy))

        forward = plan_forward(_EPS, centred, *map(facts, inputs))
        backward = plan_backward(_EPS, centred, True, *map(facts, (*inputs, incoming)))
        assert forward is not None
        assert backward is not None
        y = launch.forward(toolchain, inputs[0], inputs[1], inputs[2], _EPS, centred)
        yield Trial(forward.name, y, reference.forward(x, scale, shift, _EPS, centred), tolerance(dtype))

        gradients = launch.backward(toolchain, incoming, inputs[0], inputs[1], inputs[2], _EPS, centred, True)
        expected = reference.backward(dy, x, scale, shift, _EPS, centred)
        for name, got, wanted in zip((backward.launch.name, "fold", "fold"), gradients, expected, strict=True):
            yield Trial(name, got, wanted, tolerance(wanted.dtype))
