"""A denoiser's step under several budgets: predicted for a named card, and measured on this one."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import workbench as wb
from workbench._util.torch_private import pytree
from workbench.errors import InputError
from workbench.measure.machine import device_name
from workbench.memory.fitting.api import HEADROOM
from workbench.memory.planning.pipeline import PipelinePlanner, card_for
from workbench.memory.sizes import Size, parse_size

planner_of = cache(PipelinePlanner)


@dataclass(frozen=True)
class StepTime:
    budget: int
    seconds: float
    reserved: int
    """The peak that torch's allocator took from the card."""
    device: str
    """The card that it was measured on, or predicted for."""


def predicted_steps(model: str, side: int, card: str, budgets: Sequence[Size]) -> list[StepTime]:
    """Budgets that would need chunks are left out."""
    planner, target = planner_of(model), card_for(card)
    plan = planner.plan_stage(planner.denoisers[0], target, *planner.checked_size(side, side, None))
    layouts = {budget: plan.layout_within(budget, 0) for budget in map(parse_size, budgets) if plan.fits(budget)}
    return [
        StepTime(budget, layout.seconds(plan.workload, target.link_rate), layout.card_bytes + plan.working_bytes, card)
        for budget, layout in layouts.items()
    ]


def measured_steps(model: str, side: int, budgets: Sequence[Size]) -> list[StepTime]:
    """With random weights. Empty with no CUDA device or too little host RAM; budgets that cannot run are left out."""
    planner = planner_of(model)
    meta_model = planner.models[name := planner.denoisers[0]]
    if not torch.cuda.is_available() or 1.2 * weight_bytes(meta_model) > psutil.virtual_memory().available:
        return []
    denoiser = with_random_weights(meta_model)
    call = partial(denoiser, **random_inputs(planner.arguments(name, *planner.checked_size(side, side, None))))
    free, steps = wb.memory.capacity().free - HEADROOM, []
    for budget in (size for size in map(parse_size, budgets) if size <= free):
        with suppress(InputError):  # too small for this model
            steps.append(fitted_step(denoiser, call, budget)[0])
    return steps


def fitted_step(model: Any, call: Callable[[], Any], budget: int, runs: int = 5) -> tuple[StepTime, Any]:
    """Also returns the call's result."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, fitted = torch.cuda.memory_reserved(), wb.memory.fit(model, budget)
    try:
        seconds, result = median_seconds(call, runs)
        reserved = torch.cuda.max_memory_reserved() - before
        return StepTime(budget, seconds, reserved, device_name(torch.device("cuda"))), result
    finally:
        fitted.undo()


@torch.no_grad()
def median_seconds(call: Callable[[], Any], runs: int = 5) -> tuple[float, Any]:
    """By the wall clock, since copies and the host count too. One more run comes first, which sets up."""
    times = []
    for _ in range(1 + runs):
        start, result = time.perf_counter(), call()
        torch.accelerator.synchronize() if torch.accelerator.is_available() else None
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def real_copy(meta_model: nn.Module, device: str) -> nn.Module:
    """Its weights are not set. Make it before the model has run, and cached meta tensors of its own."""
    model = copy.deepcopy(meta_model).to_empty(device=device)
    for attributes in map(vars, model.modules()):  # such as Qwen-Image's RoPE tables, which are no buffers
        tables = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
        attributes |= {name: torch.ones_like(table, device=device) for name, table in tables.items()}
    return model


def with_random_weights(meta_model: nn.Module, device: str = "cpu") -> nn.Module:
    """A copy on that device. The numbers are drawn on the card, which is a hundred times as fast."""
    model = real_copy(meta_model, device)
    for tensor in (*model.parameters(), *model.buffers()):
        drawn = torch.randn(tensor.shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
        tensor.data.copy_(drawn * (0.5 * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1))
    return model


def random_inputs(meta_arguments: dict[str, Any]) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return dict(pytree.tree_map_only(Tensor, partial(torch.rand_like, device=device), meta_arguments))
