"""Chooses the kernel, its teams and its layouts, once for each shape."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from jit_kernels.families.adaln.checks import check
from jit_kernels.families.divisor import divisor
from jit_kernels.families.family import Family
from jit_kernels.families.operands import Facts, Ints, Operand, dense_strides
from jit_kernels.families.rows import DTYPE_CODES, SCALARS, ceil_div, fold, layout, team_size
from jit_kernels.toolchain.launcher import Launch, Prepared

__all__: list[str] = []

PACK, MOST_THREADS = 8, 512  # as in norm.h
PACKS = {"forward": (2, 4), "backward": (2,)}
"""How many a thread may hold. The first that covers a row is used."""
BLOCK_THREADS = 128
"""Small teams share a block of about so many."""
BACKWARD_PACKS = 132 * 768
"""In flight at once. More would hide more latency, but leave more partial sums. It does not follow the card, so
that the order of the sums does not either."""

FAMILY = Family(
    "adaln",
    [
        *(f"{way}<{scalar}, {packs}>" for way in PACKS for scalar in SCALARS.values() for packs in PACKS[way]),
        *("forward_generic", "backward_generic", "fold"),
    ],
)


class Axis(NamedTuple):
    """Neighbouring axes of x that every operand steps through as one."""

    size: int
    strides: Ints
    """One for each operand."""
    dims: Ints
    shared: bool
    """Whether scale and shift are both broadcast along it."""


class Backward(NamedTuple):
    launch: Prepared
    fold: Prepared | None
    partials_shape: Ints
    sums_shape: Ints
    """That of x, but 1 along the axes that the kernels sum over."""
    sums_dtypes: tuple[torch.dtype, ...]
    """Of dscale and dshift; fp32 for one that is still to be summed along other axes."""


@lru_cache(maxsize=1024)
def plan_forward(eps: float, centred: bool, *given: Facts) -> Prepared | None:
    """For x, scale and shift, not empty. None if their rows do not lie along three axes."""
    x, scale, shift = operands = [Operand(*facts) for facts in given]
    check(x, scale, shift, centred)
    axes = _axes(x.shape, operands, [False] * len(x.shape))
    if len(axes) > 3:
        return None
    axes = _three(axes, len(operands))
    teams = [axis.size for axis in axes]
    launch = _launch("forward", operands, math.prod(teams))
    return Prepared(launch, _layouts(axes, operands) + _rows(teams, x.shape[-1], eps, centred) + bytes(4))


@lru_cache(maxsize=1024)
def plan_backward(eps: float, centred: bool, sums_wanted: bool, *given: Facts) -> Backward | None:
    """As `plan_forward`, with the incoming gradient last."""
    x, scale, shift, dy = (Operand(*facts) for facts in given)
    rank, width = len(x.shape), x.shape[-1]
    operands = [x, scale, dy, x._replace(strides=dense_strides(x.shape), misalignment=0)]
    # By shape and not by stride: an expanded scale has a gradient for each row.
    shapes = [(1,) * (rank - len(operand.shape)) + tuple(operand.shape) for operand in (scale, shift)]
    axes = _axes(x.shape, operands, [sizes == (1, 1) for sizes in zip(*shapes, strict=True)])
    if len(axes) > 3:
        return None
    summed = max((axis for axis in axes if axis.shared), key=lambda axis: axis.size, default=None)
    outer, middle, inner = axes = _three(sorted(axes, key=lambda axis: axis is summed), len(operands))

    groups = outer.size * middle.size
    run = ceil_div(inner.size, max(1, BACKWARD_PACKS // (groups * ceil_div(width, PACK)))) if summed else 1
    teams = [outer.size, middle.size, ceil_div(inner.size, run)]
    sums_shape = tuple(1 if summed and dim in summed.dims else size for dim, size in enumerate(x.shape))
    dtypes = tuple(
        operand.dtype if shape == sums_shape else torch.float32
        for operand, shape in zip((scale, shift), shapes, strict=True)
    )
    written = [DTYPE_CODES[torch.float32 if summed else dtype] for dtype in dtypes]
    fields = _layouts(axes, operands) + _rows(teams, width, eps, centred)
    fields += struct.pack("=5I", inner.size, run, sums_wanted, *written)
    launch = Prepared(_launch("backward", operands, math.prod(teams)), fields)
    second = fold(FAMILY, groups, width, [teams[2]] * 2, dtypes) if summed else None
    return Backward(launch, second, (math.prod(teams), width), sums_shape, dtypes)


def _axes(shape: Ints, operands: Sequence[Operand], shared: Sequence[bool]) -> list[Axis]:
    by_dim = list(zip(*(operand.broadcast(len(shape)) for operand in operands), strict=True))
    axes: list[Axis] = []
    for dim, size in enumerate(shape[:-1]):
        if size == 1:
            continue
        axis = Axis(size, by_dim[dim], (dim,), shared[dim])
        if axes and axes[-1].shared == axis.shared and axes[-1].strides == tuple(size * s for s in axis.strides):
            before = axes.pop()
            axis = axis._replace(size=before.size * size, dims=(*before.dims, dim))
        axes.append(axis)
    return axes


def _three(axes: list[Axis], operands: int) -> list[Axis]:
    return [Axis(1, (0,) * operands, (), False)] * (3 - len(axes)) + axes


def _launch(way: str, operands: Sequence[Operand], teams: int) -> Launch:
    x = operands[0]
    width = x.shape[-1]
    dense = width % PACK == 0 and all(operand.in_packs() for operand in operands)
    if packs := next((packs for packs in PACKS[way] if dense and width <= packs * PACK * MOST_THREADS), None):
        name, size = f"{way}<{SCALARS[x.dtype]}, {packs}>", team_size(ceil_div(width, packs * PACK))
    else:
        name, size = f"{way}_generic", team_size(min(ceil_div(width, PACK), MOST_THREADS))
    count = max(1, BLOCK_THREADS // size)
    return FAMILY.kernels[name][ceil_div(teams, count), (size, count)]


def _layouts(axes: Sequence[Axis], operands: Sequence[Operand]) -> bytes:
    return b"".join(
        layout([*(axis.strides[place] for axis in axes), operand.broadcast(1)[-1]], operand.dtype)
        for place, operand in enumerate(operands)
    )


def _rows(teams: Sequence[int], width: int, eps: float, centred: bool) -> bytes:
    divisors = (*divisor(teams[1], 32), *divisor(teams[2], 32))
    return struct.pack("=9I2f", *divisors, math.prod(teams), width, centred, 1 / width, eps)
