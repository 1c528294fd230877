"""Plans the calls of one real model, and remembers the plans."""

import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jit_kernels import FallbackWarning
from workbench._util.torch_private import own_parameters
from workbench.errors import InputError
from workbench.measure.tensors import autocast_dtype_on, tensor_leaves
from workbench.memory.fitting.call_plan import CallPlan, all_resident, plan_call, vae_share
from workbench.memory.fitting.chunking import Chunking, patched_classes
from workbench.memory.fitting.dry_run import Workload
from workbench.memory.sizes import format_size
from workbench.patches.fallback import has_global_hook, has_hook
from workbench.patches.swap import BUDGET_ATTRIBUTE, is_patched
from workbench.traffic.roofs import roofs_of_card
from workbench.vae.api import DEFAULT_BUDGET_SHARE, peak_for
from workbench.vae.models import class_of
from workbench.vae.planning import BudgetTooSmall

_MAX_PLANS, _MAX_DEPTH = 16, 6
_SIZING_FLOAT = re.compile(r"(?<!guidance_)(?<!conditioning_)scale|factor|ratio")
_MEMORY_SETTINGS = {
    *("processor", "config", "_chunk_size", "use_slicing", "use_tiling"),
    *("use_framewise_decoding", "use_framewise_encoding"),
    *("tile_sample_min_size", "tile_sample_min_height", "tile_sample_min_width"),
}
SPREAD_BY = "h100"
"""The card whose roofs say how long each layer takes, unless launching its ops takes longer. Only ratios matter."""


class Call(NamedTuple):
    method: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Planner:
    def __init__(self, name: str, model: nn.Module, device: torch.device) -> None:
        self._name, self._model, self._device = name, model, device
        self._plans: dict[tuple[Hashable, tuple[torch.Size, ...]], CallPlan] = {}
        self._structure: list[Any] = []
        self._warned: set[str] = set()

    def has_changed(self) -> bool:
        """Whether the model has other modules, classes, weights or settings than when last asked. Plans then lapse."""
        before, self._structure = self._structure, [has_global_hook()]
        for module in self._model.modules():
            self._structure += [module, type(module), *((id(w), w.dtype, w.shape) for w in own_parameters(module))]
            self._structure += _memory_settings(module)
            if is_patched(type(module)):  # a hook on one of its layers changes which code it runs
                self._structure += map(has_hook, module.children())
        if before != self._structure:
            self._plans.clear()
        return before != self._structure

    def plan(self, call: Call, budget: int) -> CallPlan:
        """Raises an `InputError` if the call cannot run in `budget` bytes, its inputs included."""
        leaves = list(_leaves(_shaping_arguments(call)))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        modes = autocast_dtype_on(self._device.type), _attention_backends(), self._model.training
        kind = call.method, call.function.__qualname__, budget, modes, *(getattr(x, "dtype", x) for x in leaves)
        key = kind, tuple(tensor.shape for tensor in tensors)
        held = _held_bytes(tensors)
        if not (plan := self._plans.pop(key, None)):
            if similar := self._roomy_plan(*key, budget - held):
                return similar
            plan = self._new_plan(call, budget - held)
            peaks = plan.workload.allocated + held, plan.workload.expected + held
            plan = replace(plan, workload=replace(plan.workload, allocated=peaks[0], expected=peaks[1]))
            self._require_fit(plan, budget)
        self._plans = dict(list(self._plans.items())[1 - _MAX_PLANS :]) | {key: plan}
        return plan

    def _roomy_plan(self, kind: Hashable, shapes: tuple[torch.Size, ...], budget: int) -> CallPlan | None:
        """A plan for similar shapes that has all weights resident, with room to spare: KV caches grow each token."""
        for (other_kind, other_shapes), plan in self._plans.items():
            pairs = zip(shapes, other_shapes, strict=True)
            if other_kind == kind and plan.chunking.vae_budget is None and plan.chunking.is_exact:
                growth = max((new.numel() / max(1, old.numel()) for new, old in pairs), default=1)
                room = budget - 8 * plan.working_bytes  # twice the tokens are four times the scores
                if 0.5 <= growth <= 2 and sum(w.nbytes for w in self._model.parameters()) <= room:
                    return plan
        return None

    def _new_plan(self, call: Call, budget: int) -> CallPlan:
        is_vae = self._is_for_wb_vae(call)
        if is_vae and is_patched(type(self._model)):
            return self._vae_plan(call, budget, {})
        try:
            arguments, roofs = (call.args, call.kwargs), roofs_of_card(SPREAD_BY)
            plan = plan_call(self._model, call.function, arguments, budget, roofs, self._device, may_chunk=not is_vae)
        except Exception as error:  # if the call itself is at fault, running it raises the error again
            return self._guessed_plan(budget, error)
        if is_vae and not plan.fits(budget) and (classes := patched_classes(self._model)):
            plan = self._vae_plan(call, budget, classes)
        return plan

    def _is_for_wb_vae(self, call: Call) -> bool:
        with suppress(InputError):
            return call.method in ("decode", "encode")[: 1 + (class_of(self._model).layout != "ltx")]
        return False

    def _vae_plan(self, call: Call, budget: int, classes: Mapping[nn.Module, type[nn.Module]]) -> CallPlan:
        """wb.vae plans its own memory, and reads the weights without calling their modules."""
        plan = self._plan_of(all_resident(self._model))
        share = vae_share(plan, budget)
        vae_budget = min(share, vars(self._model).get(BUDGET_ATTRIBUTE, share))
        x = max(tensor_leaves((call.args, call.kwargs)), key=lambda tensor: tensor.ndim, default=None)
        if x is None:
            raise InputError(f"{self._name}.{call.method} takes a tensor.")
        inputs_bytes = _held_bytes(_leaves(_shaping_arguments(call)))
        try:
            peak = peak_for(self._model, x, vae_budget, self._device, encode=call.method == "encode")
        except BudgetTooSmall as error:
            if vae_budget < share:  # the one that was given to wb.patch
                raise
            least = inputs_bytes + plan.min_bytes + math.ceil(error.minimum / DEFAULT_BUDGET_SHARE) + 1
            raise self._too_small(least, budget + inputs_bytes, error.minimum) from None
        workload = replace(plan.workload, allocated=peak, expected=int(peak / DEFAULT_BUDGET_SHARE))
        return replace(plan, workload=workload, chunking=Chunking(classes=classes, vae_budget=vae_budget))

    def _guessed_plan(self, budget: int, error: Exception) -> CallPlan:
        """The blocks are taken to run in order, and to be the only users of their weights."""
        blocks = list(_blocks(self._model))
        scopes: dict[Tensor, frozenset[nn.Module]] = dict.fromkeys(self._model.parameters(), frozenset())
        scopes |= {weight: frozenset([block]) for block in blocks for weight in block.parameters()}
        calls = tuple((block, index + 0.0, index + 1.0) for index, block in enumerate(blocks))
        guess = max(0, min(budget // 2, budget - self._plan_of(Workload(0, 0, calls, scopes)).min_bytes))
        self._warn_once(
            f"fit cannot predict the activations of {self._name}. It leaves them {format_size(guess)}, which they may "
            f"exceed. On meta tensors the call raised {type(error).__name__}: {' '.join(str(error).split()):.200}"
        )
        return self._plan_of(Workload(guess, guess, calls, scopes))

    def _plan_of(self, workload: Workload) -> CallPlan:
        return CallPlan(self._model, workload, Chunking(), self._device.type == "cuda")

    def _require_fit(self, plan: CallPlan, budget: int) -> None:
        if not plan.fits(budget):
            raise self._too_small(plan.min_bytes, budget, plan.working_bytes)
        if not plan.chunking.is_exact:
            self._warn_once(
                f"The activations of {self._name} do not fit in {format_size(budget)}, so it runs {plan.chunking}. Its "
                "results are then equal to rounding, and not bit for bit."
            )

    def _too_small(self, least: int, budget: int, working_bytes: int) -> InputError:
        return InputError(
            f"fit: this call of {self._name} needs a budget of {format_size(least, at_least=True)}, and has "
            f"{format_size(budget)}. Of that, {format_size(working_bytes)} is working memory. Use a smaller size or "
            "batch, or a larger budget."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=2)


def _memory_settings(module: nn.Module) -> list[Any]:
    """What diffusers and transformers let a user set on a module, to trade speed for memory."""
    if not (settings := {name: vars(module)[name] for name in vars(module).keys() & _MEMORY_SETTINGS}):
        return []
    processor, config = settings.pop("processor", None), settings.pop("config", None)
    backends = getattr(processor, "_attention_backend", None), getattr(config, "_attn_implementation", None)
    return [settings, type(processor), *backends]


def _attention_backends() -> Hashable:
    """What torch's `sdpa_kernel` and diffusers' `attention_backend` allow just now."""
    cuda, dispatch = torch.backends.cuda, sys.modules.get("diffusers.models.attention_dispatch")
    chosen = dispatch and dispatch._AttentionBackendRegistry.get_active_backend()[0]
    return chosen, cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()


def _held_bytes(leaves: Iterable[Any]) -> int:
    """The inputs, and the last call's result."""
    return 2 * sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


def _shaping_arguments(call: Call) -> list[Any]:
    """All but a timestep that is a plain number, which changes at each step and shapes nothing.

    Most floats are like that too, so one counts only if its name suggests a size.
    """
    names = list(inspect.signature(call.function).parameters) + [""] * len(call.args)
    named = (*zip(names, call.args, strict=False), *sorted(call.kwargs.items()))
    return [
        (name, repr(value) if isinstance(value, float) and _SIZING_FLOAT.search(name) else value)
        for name, value in named
        if not (name in ("t", "timestep") and isinstance(value, int))
    ]


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, integers and text in an argument, also among the attributes of an object such as a KV cache."""
    if isinstance(value, Tensor | int | str | NoneType):
        yield value
    elif depth < _MAX_DEPTH and not isinstance(value, nn.Module | type | FunctionType | MethodType | ModuleType):
        parts = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _leaves(part, depth + 1)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        yield from [child] if is_block else _blocks(child)
