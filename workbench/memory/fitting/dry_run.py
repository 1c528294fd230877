"""Runs a model's call on meta tensors, to learn its working memory and when it uses each weight. Nothing changes."""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench._util.torch_private import schema_of, silence_forward_hooks, storage_id
from workbench.measure.tensors import tensor_leaves
from workbench.memory.fitting.op_times import HOST_SECONDS_PER_OP, seconds_of
from workbench.memory.profiling.meta_ops import MetaOps, operands
from workbench.memory.profiling.result import replay
from workbench.memory.profiling.saved_state import put_on_meta, state_restored
from workbench.memory.profiling.tracer import Tracer
from workbench.traffic.modules import ModuleTracker
from workbench.traffic.operands import TensorIds, UncountableOp, make_step
from workbench.traffic.roofs import Roofs


@dataclass(frozen=True, eq=False)
class Workload:
    """What one call needs. Times are predicted, with all weights on the card."""

    allocated: int
    expected: int
    calls: tuple[tuple[nn.Module, float, float], ...]
    """Each call of a module, in order, with the seconds at its start and at its end."""
    scopes: Mapping[Tensor, frozenset[nn.Module]]
    """For each weight that is used, the modules whose calls enclose all of its uses. None do, if it is written."""
    seconds: float = 0.0
    recasts_weights: bool = False
    """Whether weights are replaced as it runs, as they are by casting from fp8 and back."""

    @cached_property
    def structure(self) -> Hashable:
        """Equal for two workloads if a layout for one is safe for the other."""
        return tuple(call[0] for call in self.calls), frozenset((id(key), scope) for key, scope in self.scopes.items())


def dry_run(
    model: nn.Module,
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    roofs: Roofs,
    card: torch.device | None = None,
) -> Workload:
    """`function` calls `model`. It gets meta copies of `arguments`. `card` is as in `meta_as_gpu`."""
    tracer = _WeightTracer(roofs)
    tracer.modules.register(model)
    with _MetaCopies(tracer.meta_ops):
        args, kwargs = copy.deepcopy(arguments)
    with torch.random.fork_rng([]), state_restored(model):
        _put_on_meta(model, tracer)
        with tracer.tracing(on_meta=True, card=card), _device_reads_noted(tracer):
            result = function(*args, **kwargs)
        for tensor in tensor_leaves(result):  # a view of a weight must outlive the call, and a slot does not
            tracer.note_use(storage_id(tensor))
    profile, calls = replay(tracer.allocations, tracer.events), tuple(map(tuple, tracer.calls.finished))
    return Workload(profile.allocated, profile.expected, calls, tracer.scopes, tracer.calls.clock, tracer.recasts)


class _CallTracker(ModuleTracker):
    def __init__(self) -> None:
        super().__init__()
        self.clock, self.finished, self.running = 0.0, list[Any](), list[Any]()

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        super()._enter(module, inputs)
        self.running.append([module, self.clock, self.clock])
        self.finished.append(self.running[-1])

    def _leave(self, *_: Any) -> None:
        super()._leave()
        self.running.pop()[2] = self.clock


class _WeightTracer(Tracer):
    def __init__(self, roofs: Roofs) -> None:
        self.calls, self._roofs, self.recasts = _CallTracker(), roofs, False
        super().__init__(self.calls)
        self.weights: dict[int, Tensor] = {}
        """The real weights, by the id of their stand-in's storage."""
        self.scopes: dict[Tensor, frozenset[nn.Module]] = {}
        self._seconds: dict[Hashable, float] = {}
        self._host_clock = 0.0

    def after_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, key: Hashable) -> None:
        written = set(map(storage_id, operands(result))) if schema_of(op).is_mutable else ()
        for storage in map(storage_id, operands(*args, *kwargs.values())):
            self.note_use(storage, is_written=storage in written)
        if key not in self._seconds:
            self._seconds[key] = 0.0
            with suppress(UncountableOp):
                if (step := make_step(op, args, kwargs, result, TensorIds())) and not step.view:
                    self._seconds[key] = seconds_of(step, self._roofs)
        if seconds := self._seconds[key]:  # a kernel starts once the host has launched it
            self._host_clock += HOST_SECONDS_PER_OP
            self.calls.clock = max(self.calls.clock, self._host_clock) + seconds

    def note_use(self, storage: int, *, is_written: bool = False) -> None:
        if (weight := self.weights.get(storage)) is not None:
            running = frozenset(() if is_written else (call[0] for call in self.calls.running))
            self.scopes[weight] = self.scopes.get(weight, running) & running

    def _line(self) -> str:
        return ""  # finding it would take a tenth of the time

    def _free(self, key: int, number: int) -> None:
        super()._free(key, number)
        self.recasts |= self.weights.pop(key, None) is not None


class _MetaCopies(TorchFunctionMode):
    """Under it, `deepcopy` makes a meta tensor of each tensor, however deep that lies in a cache or other object."""

    def __init__(self, meta_ops: MetaOps) -> None:
        super().__init__()
        self._meta_ops = meta_ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._meta_ops.stand_in(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _put_on_meta(model: nn.Module, tracer: _WeightTracer) -> None:
    for module in model.modules():
        silence_forward_hooks(module)
        if (hooks := vars(module).get("_diffusers_hook")) and not hooks.get_hook("layerwise_casting"):
            vars(module).pop("forward", None)  # diffusers' caches skip blocks in some calls, and not in others
    for weight, twin in put_on_meta(model, tracer.meta_ops.stand_in).items():
        tracer.weights[storage_id(twin.requires_grad_(False))] = weight


def _device_reads_noted(tracer: _WeightTracer) -> AbstractContextManager[Any]:
    """Code such as `x.to(self.head.weight.device)` needs the weight on the card, though no op reads it there."""

    def device(weight: Tensor) -> Any:
        if (found := Tensor.device.__get__(weight)).type == "meta":  # type: ignore[attr-defined]
            tracer.note_use(storage_id(weight))
        return found

    return mock.patch.object(nn.Parameter, "device", property(device))
