"""Chooses the kernels, their grids and their parameters. Plans are cached by shape, strides and dtype."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from jit_kernels._math import cdiv
from jit_kernels.families.divisor import divisor
from jit_kernels.families.family import Family
from jit_kernels.families.operands import Ints, Operand, OperandKey
from jit_kernels.families.rows import CPP_BOOLS, CPP_TYPES, DTYPE_CODES, LANES
from jit_kernels.families.sum_partials import plan_sum_partials
from jit_kernels.families.window.reference import window_counts
from jit_kernels.families.window_attention.checks import MAX_HEAD_DIM, check
from jit_kernels.families.window_attention.params import AttentionParams, Axis, Geometry, PackBiasParams
from jit_kernels.families.window_attention.reference import Options
from jit_kernels.toolchain.launcher import PreparedLaunch

PACK, TILE_ROWS, BIAS_BLOCK = 8, 16, 128  # as in common.h, tile.h and bias.h
FORWARD_BLOCKS, MAX_WINDOWS_PER_BLOCK = 132 * 20, 2
"""In a grid larger than this, a block takes several windows, and finds its bias in L1 for all but the first."""
BACKWARD_BLOCKS = 132 * 3
"""More would write more partial sums. It is the same on every GPU, so that the order of summation is too."""
MAX_SUM_WIDTH = 1 << 16
"""`sum_partials` spends a block on eight columns. A large window's dbias has millions, and few rows: torch sums it."""
_MAX_GRID_Z = 65535


class Variant(NamedTuple):
    """The kernels for one dtype and head width, which are built together at their first use."""

    dtype: torch.dtype
    dim: int

    @property
    def tile(self) -> int:
        """In tokens. Two fp32 tiles of 64x64 would not fit in the 32 KiB of an Apple GPU."""
        return 64 if self.dim * self.dtype.itemsize <= 128 else 32

    @property
    def forward_tiles(self) -> Ints:
        """A 12x12 window is three tiles of 48. In tiles of 64, 44% of its scores would be those of absent tokens."""
        return (64, 48) if self.tile == 64 else (self.tile,)

    def instance(self, kernel: str, *more: object) -> str:
        return f"{kernel}<{', '.join(map(str, (CPP_TYPES[self.dtype], self.dim, *more)))}>"

    def instances(self) -> list[str]:
        return [
            self.instance("forward", self.tile, "true"),
            *(self.instance("forward", tile, "false") for tile in self.forward_tiles),
            *(self.instance(kernel, self.tile) for kernel in ("backward_one_tile", "backward", "backward_bias")),
            "pack_bias",
            "sum_partials",
        ]


FAMILIES = {
    variant: Family("window_attention", variant.instances(), variant)
    for variant in starmap(Variant, product(CPP_TYPES, (32, MAX_HEAD_DIM)))
}
DEFAULT_VARIANT = Variant(torch.bfloat16, 32)
FAMILY = FAMILIES[DEFAULT_VARIANT]


def variant_for(qkv: Tensor | Operand) -> Variant:
    """Some variant, also for a dtype or a width that `check` will refuse."""
    dtype = qkv.dtype if qkv.dtype in CPP_TYPES else DEFAULT_VARIANT.dtype
    return Variant(dtype, 32 if qkv.shape[-1] <= 32 else MAX_HEAD_DIM)


class PackBias(NamedTuple):
    launch: PreparedLaunch
    shape: Ints


class ForwardPlan(NamedTuple):
    pack_bias: PackBias
    launch: PreparedLaunch
    reads_padding: bool


class PartialSum(NamedTuple):
    shape: Ints
    """Of the partial sums: rows, and then the gradient's shape."""
    launch: PreparedLaunch | None
    """None past `MAX_SUM_WIDTH`."""


class BackwardPlan(NamedTuple):
    pack_bias: PackBias
    launch: PreparedLaunch
    reads_padding: bool
    bias_launch: PreparedLaunch | None
    """For a window of several tiles."""
    statistics_shape: Ints
    """Of what `launch` leaves for `bias_launch`."""
    dbias: PartialSum | None
    dscales: PartialSum | None
    dpadding: PartialSum | None


@lru_cache(maxsize=1024)
def plan_forward(options: Options, allow_tf32: bool, *keys: OperandKey | None) -> ForwardPlan:
    """`keys` describe the four `Operands`, of which qkv is not empty."""
    problem = _Problem(options, allow_tf32, keys, is_forward=True)
    blocks_per_window = problem.heads * problem.tiles
    per_block = min(max(problem.windows * blocks_per_window // FORWARD_BLOCKS, 1), MAX_WINDOWS_PER_BLOCK)
    groups = min(cdiv(problem.windows, per_block), _MAX_GRID_Z)
    kernel = problem.variant.instance("forward", problem.tile, CPP_BOOLS[problem.tiles == 1])
    launch = problem.launch(kernel, problem.tiles, groups)
    return ForwardPlan(problem.pack_bias(orientations=1), launch, problem.reads_padding)


@lru_cache(maxsize=1024)
def plan_backward(
    options: Options, allow_tf32: bool, wanted: tuple[bool, ...], *keys: OperandKey | None
) -> BackwardPlan:
    """As `plan_forward`. `wanted` says which of the operands need a gradient."""
    problem = _Problem(options, allow_tf32, keys, is_forward=False)
    variant, tile, tiles, heads = problem.variant, problem.tile, problem.tiles, problem.heads
    _, dbias, dscales, dpadding = wanted
    needs = (dbias, dscales, dpadding and problem.reads_padding)

    def groups_for(blocks_per_window: int) -> int:
        return min(max(BACKWARD_BLOCKS // blocks_per_window, 1), problem.windows)

    def partial_sum(operand: Operand | None, rows: int, *shape: int) -> PartialSum:
        assert operand is not None
        if (width := math.prod(shape)) > MAX_SUM_WIDTH:
            return PartialSum((rows, *shape), None)
        return PartialSum((rows, *shape), plan_sum_partials(FAMILIES[variant], 1, width, [rows], [operand.dtype]))

    groups, bias_groups = groups_for(heads), groups_for(heads * tiles**2)
    warps = groups * tile // TILE_ROWS
    bias_launch = problem.launch(variant.instance("backward_bias", tile), tiles**2, bias_groups)
    return BackwardPlan(
        pack_bias=problem.pack_bias(orientations=1 if tiles == 1 else 2),
        launch=problem.launch(
            variant.instance("backward_one_tile" if tiles == 1 else "backward", tile), 1, groups, needs
        ),
        reads_padding=problem.reads_padding,
        bias_launch=bias_launch if dbias and tiles > 1 else None,
        statistics_shape=(problem.windows, heads, 3, tiles * tile),
        dbias=partial_sum(problem.bias, bias_groups, heads, problem.tokens, problem.tokens) if dbias else None,
        dscales=partial_sum(problem.head_scales, warps, heads) if dscales else None,
        dpadding=partial_sum(problem.padding, warps, 3, heads, problem.head_dim) if needs[2] else None,
    )


class _Problem:
    """What the forward and the backward derive alike from their operands."""

    def __init__(self, options: Options, allow_tf32: bool, keys: Sequence[OperandKey | None], is_forward: bool) -> None:
        qkv, self.bias, self.head_scales, self.padding = (Operand(*key) if key else None for key in keys)
        assert qkv is not None
        check(qkv, self.bias, self.head_scales, self.padding, options.window, options.shift)
        batch, *size, _, self.heads, head_dim = qkv.shape
        self.options, self.allow_tf32, self.size = options, allow_tf32, size
        self.head_dim = cdiv(head_dim, PACK) * PACK
        self.tokens, self.windows = math.prod(options.window), batch * math.prod(window_counts(size, options.window))
        self.reads_padding = self.padding is not None and self.windows * self.tokens > batch * math.prod(size)
        self.variant = variant_for(qkv)
        choices = self.variant.forward_tiles if is_forward and self.tokens > self.variant.tile else (self.variant.tile,)
        self.tile = min(choices, key=lambda tile: cdiv(self.tokens, tile) * tile)
        self.kernels = FAMILIES[self.variant].kernels
        self.tiles = cdiv(self.tokens, self.tile)

    def launch(self, kernel: str, tiles: int, groups: int, needs: tuple[bool, ...] = (False,) * 3) -> PreparedLaunch:
        needs_dbias, needs_dscales, needs_dpadding = needs
        params = AttentionParams(
            geometry=self._geometry(),
            windows=self.windows,
            groups=groups,
            windows_per_block=cdiv(self.windows, groups),
            tiles=self.tiles,
            heads=self.heads,
            head_dim=self.head_dim,
            scale=self.options.scale,
            masked_score=self.options.masked_score / math.log(2),
            head_scales_dtype=DTYPE_CODES[self.head_scales.dtype] if self.head_scales else 0,
            has_head_scales=self.head_scales is not None,
            has_padding=self.reads_padding,
            cosine=self.options.cosine,
            allow_tf32=self.allow_tf32,
            needs_dbias=needs_dbias,
            needs_dscales=needs_dscales,
            needs_dpadding=needs_dpadding,
        )
        threads = self.tile // TILE_ROWS * LANES
        return PreparedLaunch(self.kernels[kernel][(self.heads, tiles, groups), threads], params)

    def pack_bias(self, orientations: int) -> PackBias:
        padded = self.tiles * self.tile
        head_stride, query_stride, key_stride = self.bias.strides if self.bias else (0, 0, 0)
        params = PackBiasParams(
            head_stride=head_stride,
            query_stride=query_stride,
            key_stride=key_stride,
            heads=self.heads,
            tokens=self.tokens,
            padded_tokens=padded,
            has_bias=self.bias is not None,
            dtype=DTYPE_CODES[self.bias.dtype] if self.bias else 0,
        )
        launch = self.kernels["pack_bias"][(padded**2 // BIAS_BLOCK, self.heads, orientations), BIAS_BLOCK]
        return PackBias(PreparedLaunch(launch, params), (orientations, self.heads, padded, padded))

    def _geometry(self) -> Geometry:
        given = zip(self.size, self.options.window, self.options.shift, strict=True)
        axes = []
        for size, window, shift in [(1, 1, 0), *given][-3:]:
            count = cdiv(size, window)
            period = count * window if self.options.pad_first else size
            axis = Axis(
                window=divisor(window),
                count=divisor(count),
                size=size,
                period=period,
                shift=shift % period,
                first_wrapped=count * window - shift,
                first_edge=max(size - shift, 0) // window,
            )
            axes.append(axis)
        return Geometry(axes=tuple(axes), tokens=self.tokens)
