"""Small inputs that between them launch every adaLN kernel."""

from collections.abc import Iterator
from itertools import product

import torch

from jit_kernels.families.adaln import launch, reference
from jit_kernels.families.adaln.plan import FORWARD_PACKS, MOST_THREADS, PACK, plan_backward, plan_forward
from jit_kernels.families.operands import facts
from jit_kernels.families.rows import SCALARS
from jit_kernels.families.selftest import Trial, noise, tolerance
from jit_kernels.toolchain.interface import Toolchain

__all__: list[str] = []

_EPS = 1e-6


def trials(toolchain: Toolchain, device: torch.device) -> Iterator[Trial]:
    # An odd width, and one for each number of packs: a short row, or one just past what fewer can hold.
    widths = [77, 1160, *(packs * PACK * MOST_THREADS + PACK for packs in FORWARD_PACKS[:-1])]
    dtypes = [(dtype, modulation) for dtype in SCALARS for modulation in dict.fromkeys((dtype, torch.float32))]
    for number, ((dtype, modulation), width, centred) in enumerate(product(dtypes, widths, (False, True))):
        x, dy = noise((2, 2, 2, width), dtype, 2 * number)
        scale, shift = noise((2, 2, 1, width), modulation, 2 * number + 1)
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
