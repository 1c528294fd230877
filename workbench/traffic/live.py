"""Facts from a live call."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from workbench.measure.machine import device_name
from workbench.measure.tensors import tensors_in
from workbench.measure.watching import Watcher
from workbench.traffic import roofs
from workbench.traffic.facts import Facts, Launch, Step
from workbench.traffic.modules import Modules
from workbench.traffic.operands import Identities, Unpriced, step_of
from workbench.traffic.stopwatches import OURS, Stopwatch

__all__: list[str] = []

_TRANSFERS = ("aten::copy_", "aten::_to_copy", "aten::_local_scalar_dense")


class _Seen(NamedTuple):
    launch: Launch
    devices: frozenset[torch.device]
    real: bool


def facts_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Facts:
    recorder, given = _Recorder(), tensors_in((args, kwargs))
    if isinstance(owner := getattr(fn, "__self__", fn), nn.Module):
        recorder.modules.name(owner)
        given += owner.parameters()
    on_meta = any(tensor.is_meta for tensor in given)
    timed = nullcontext() if on_meta else recorder.stopwatch.running()
    with timed, recorder.modules.tracked(), _FusedAttentionOnMeta() if on_meta else nullcontext(), recorder:
        result = fn(*args, **kwargs)
    alive = recorder.ids.alive()
    del result
    return _gathered(recorder, alive)


class _Recorder(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.ids, self.modules, self.stopwatch = Identities(), Modules(), Stopwatch()
        self.seen: dict[int, _Seen] = {}
        self._numbers = count()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.stopwatch.lap(number := next(self._numbers)):
            result = op(*args, **kwargs)
        tensors = tensors_in((args, kwargs, result))
        with self.stopwatch.lap(OURS), _disable_current_modes():
            try:
                if (step := step_of(op, args, kwargs, result, self.ids)) is None:
                    return result
                launch = Launch(step.op, (_with_tf32(step, tensors),), module=self.modules.current())
            except Unpriced:
                launch = Launch(op.name(), (), module=self.modules.current())
        real = not any(tensor.is_meta or isinstance(tensor, FakeTensor) for tensor in tensors)
        self.seen[number] = _Seen(launch, frozenset(tensor.device for tensor in tensors), real)
        return result


class _FusedAttentionOnMeta(TorchFunctionMode):
    """Left to itself, the meta device takes the math kernel, whose scores no card with a fused kernel would store."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_fused_attention if func is nn.functional.scaled_dot_product_attention else func)(*args, **kwargs or {})


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if not (query.is_meta and query.ndim == 4 and torch.backends.cuda.flash_sdp_enabled()):
        return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out: Tensor = fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]
    return out


def _with_tf32(step: Step, tensors: list[Tensor]) -> Step:
    if step.matrix != "fp32" or not tensors[0].is_cuda or torch.version.hip:
        return step
    backend: Any = torch.backends.cudnn.conv if "conv" in step.op else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return step._replace(matrix="tf32") if backend.fp32_precision == "tf32" or "attention" in step.op else step


def _gathered(recorder: _Recorder, alive: set[int]) -> Facts:
    """Beside a GPU, what runs on the host or crosses the bus is no traffic of the card's memory."""
    devices = Counter(device for one in recorder.seen.values() for device in one.devices if device.type != "cpu")
    device = devices.most_common(1)[0][0] if devices else torch.device("cpu")
    seen = {number: one for number, one in recorder.seen.items() if not devices or _stays_on_a_card(one)}
    real = bool(seen) and all(one.real for one in seen.values())

    times = recorder.stopwatch.wall_us if real and device.type != "cuda" else None
    strays, activity = list[Launch](), None
    if found := recorder.stopwatch.on_the_card(set(seen)):
        if not devices:  # compiled code, which calls no op
            device, seen, real = torch.device("cuda", torch.cuda.current_device()), {}, True
        times, strays, activity = found

    def finished(number: int, launch: Launch) -> Launch:
        steps = tuple(
            step._replace(results=tuple(one._replace(kept=one.storage in alive) for one in step.results))
            for step in launch.steps
        )
        free = bool(steps) and steps[0].view
        return launch._replace(steps=steps, time_us=None if times is None else 0.0 if free else times.get(number, 0.0))

    launches = (*(finished(number, one.launch) for number, one in sorted(seen.items())), *strays)
    measured = None
    if real:
        with suppress(torch.OutOfMemoryError), _disable_current_modes():  # the result says that it has no roofs
            measured = roofs.measure(device, {step.matrix for one in launches for step in one.steps if step.matrix})
    return Facts("live", device_name(device) if real else None, launches, activity, True, measured)


def _stays_on_a_card(one: _Seen) -> bool:
    on_cards = [device.type != "cpu" for device in one.devices]
    crosses = len(one.devices) > 1 or one.launch.name == _TRANSFERS[-1]
    return any(on_cards) and not (one.launch.name in _TRANSFERS and crosses)
