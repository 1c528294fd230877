"""Plans and launches the kernels of `gated.h`, for inputs that are not empty and whose width `fits`."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from jit_kernels._math import cdiv
from jit_kernels.families.adaln.gated_reference import Options
from jit_kernels.families.adaln.launch import sum_to_like
from jit_kernels.families.adaln.params import GatedParams
from jit_kernels.families.adaln.plan import (
    BACKWARD_THREADS,
    FAMILY,
    GATED_KERNELS,
    GATED_PACKS,
    MAX_THREADS,
    PACK,
    norm_params,
)
from jit_kernels.families.operands import Operand, OperandKey, operand_key
from jit_kernels.families.rows import LANES, layout
from jit_kernels.families.sum_partials import plan_sum_partials
from jit_kernels.toolchain.interface import Toolchain
from jit_kernels.toolchain.launcher import PreparedLaunch

_MODULATION = ("gate", "scale", "shift")
_SUMMED_TOGETHER = ((0, 0), (1, 2))  # of those: `sum_partials` takes one or two


class _Plan(NamedTuple):
    launch: PreparedLaunch
    blocks_per_sample: int
    sum_partials: list[PreparedLaunch]
    """Empty unless the tokens share the modulation, and its gradients are needed."""
    sums_dtypes: list[torch.dtype]
    """fp32 where the batch or the channels remain to be summed."""


def fits(direction: str, x: Tensor) -> bool:
    """Whether a block can hold a row in its registers."""
    return x.shape[-1] % PACK == 0 and x.shape[-1] <= GATED_PACKS[direction][x.dtype] * PACK * MAX_THREADS


def forward(
    toolchain: Toolchain, x: Tensor, branch: Tensor, modulation: Sequence[Tensor], options: Options
) -> list[Tensor]:
    named = {"x": x, "branch": branch} | dict(zip(_MODULATION, modulation, strict=False))
    plan, (x, branch, gate, *norm) = _prepare("forward", named, options, False)
    results = [x.new_empty(x.shape) for _ in range(2 if norm else 1)]
    plan.launch(toolchain, x.device, x, branch, gate, *(norm or (gate, gate)), results[0], results[-1])
    return results


def backward(
    toolchain: Toolchain,
    grads: Sequence[Tensor],
    total: Tensor | None,
    branch: Tensor,
    modulation: Sequence[Tensor],
    options: Options,
    needs_param_grads: bool,
) -> list[Tensor]:
    """Returns dx if there is a norm; dbranch; and the modulation's gradients if `needs_param_grads`."""
    named = {"x": branch if total is None else total, "branch": branch, "dsum": grads[0], "dy": grads[-1]}
    named |= zip(_MODULATION, modulation, strict=False)
    plan, (total_or_branch, branch, dsum, dy, gate, *norm) = _prepare("backward", named, options, needs_param_grads)
    results = [branch.new_empty(branch.shape) for _ in grads]
    shape = (len(modulation), len(branch), plan.blocks_per_sample, branch.shape[2]) if needs_param_grads else (1,)
    partials = branch.new_empty(shape, dtype=torch.float32)
    inputs = total_or_branch, branch, gate, norm[0] if norm else gate, dsum, dy
    plan.launch(toolchain, branch.device, *inputs, results[0], results[-1], partials)
    if not needs_param_grads:
        return results
    if not plan.sum_partials:
        return [*results, *(sum_to_like(grad, like).clone() for grad, like in zip(partials, modulation, strict=True))]
    sums = [partials.new_empty(len(branch), 1, branch.shape[2], dtype=dtype) for dtype in plan.sums_dtypes]
    for launch, (first, last) in zip(plan.sum_partials, _SUMMED_TOGETHER, strict=False):
        launch(toolchain, branch.device, partials[first], partials[last], sums[first], sums[last])
    return [*results, *map(sum_to_like, sums, modulation)]


def _prepare(
    direction: str, named: Mapping[str, Tensor], options: Options, needs_param_grads: bool
) -> tuple[_Plan, list[Tensor]]:
    """The plan, and the tensors to launch it on: copies, if a row of any is strided or misaligned."""
    tensors = list(named.values())
    if plan := _plan(direction, tuple(named), options, needs_param_grads, *map(operand_key, tensors)):
        return plan, tensors
    width = tensors[0].shape[-1]
    dense = {}
    for name, tensor in named.items():  # one that is spread over the channels has its gradient summed over them
        dtype = tensor.dtype if tensor.shape[-1:] == (width,) else torch.float32
        dense[name] = tensor.new_empty((*tensor.shape[:-1], width), dtype=dtype).copy_(tensor)
    return _prepare(direction, dense, options, needs_param_grads)


@lru_cache(maxsize=1024)
def _plan(
    direction: str, names: tuple[str, ...], options: Options, needs_param_grads: bool, *keys: OperandKey
) -> _Plan | None:
    operands = {name: Operand(*key) for name, key in zip(names, keys, strict=True)}
    if not all(operand.allows_vector_access() for operand in operands.values()):
        return None
    (batch, tokens, width), dtype = operands["x"].shape, operands["x"].dtype
    threads, blocks = cdiv(width, GATED_PACKS[direction][dtype] * PACK * LANES) * LANES, tokens
    modulation, sum_partials = [operands[name] for name in _MODULATION if name in operands], []
    dtypes = [each.dtype if math.prod(each.shape) == batch * width else torch.float32 for each in modulation]
    if needs_param_grads and all(len(each.shape) < 2 or each.shape[-2] == 1 for each in modulation):
        blocks = cdiv(tokens, cdiv(tokens, max(1, BACKWARD_THREADS // (batch * threads))))
        groups = filter(None, (dtypes[first : last + 1] for first, last in _SUMMED_TOGETHER))
        sum_partials = [plan_sum_partials(FAMILY, batch, width, [blocks] * len(group), group) for group in groups]
    strides = {name: operand.broadcast_strides(3) for name, operand in operands.items()}
    layouts = {name: layout((b, 0, n, 1), operands[name].dtype) for name, (b, n, _) in strides.items()}
    params = GatedParams(
        **dict.fromkeys(("scale", "shift", "dsum", "dy"), layouts["gate"]) | layouts,
        norm=norm_params((batch, 1, blocks), width, options.eps, options.centred),
        tokens=tokens,
        has_norm="scale" in operands,
        norms_branch=options.branch_eps is not None,
        needs_param_grads=needs_param_grads,
        branch_eps=options.branch_eps or 0,
        partials_stride=batch * blocks * width,
    )
    kernel = FAMILY.kernels[GATED_KERNELS[direction, dtype]]
    return _Plan(PreparedLaunch(kernel[batch * blocks, threads], params), blocks, sum_partials, dtypes)
