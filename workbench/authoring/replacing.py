"""`wb.replace`: a user's function as the forward of some of a model's modules, and what that changes."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import CheckError, InputError
from workbench.measure.clocks import Sample, clock_for
from workbench.measure.machine import device_name
from workbench.measure.standard import Function
from workbench.measure.tensors import replica, tensors_in, widened
from workbench.measure.timings import LEAST_ROUNDS, Estimate
from workbench.memory.sizes import format_size
from workbench.tables import Table, Tabular, shortened

__all__ = ["replace"]

_ABSENT = object()


class _Site:
    """One module, whose forward can be switched."""

    def __init__(self, module: nn.Module, fn: Function, takes_module: bool) -> None:
        def forward(owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return fn(owner, *args, **kwargs) if takes_module else fn(*args, **kwargs)

        self.module, self.new = module, MethodType(forward, module)
        self.attribute = "_old_forward" if "_old_forward" in vars(module) else "forward"  # inside accelerate's hook
        self.old = vars(module).get(self.attribute, _ABSENT)

    def switch(self, on: bool) -> None:
        vars(self.module).pop(self.attribute, None)
        if (forward := self.new if on else self.old) is not _ABSENT:
            vars(self.module)[self.attribute] = forward

    def is_on(self) -> bool:
        return vars(self.module).get(self.attribute) is self.new


@dataclass(frozen=True)
class Run:
    time: Estimate
    peak_bytes: int
    host_bound: bool


@dataclass(frozen=True)
class Replacement(Tabular):
    replaced: tuple[str, ...]
    device: str
    before: Run
    after: Run
    largest_difference: float
    relative_difference: float
    """‖after − before‖ / ‖before‖, over all outputs."""
    _sites: list[_Site] = field(repr=False, compare=False)

    @property
    def speedup(self) -> float:
        return self.before.time.median / self.after.time.median

    def undo(self) -> None:
        """Harmless to repeat."""
        if not all(site.is_on() for site in self._sites):
            raise InputError("undo: a module's forward has been replaced again since. Undo that first.")
        while self._sites:
            self._sites.pop().switch(False)

    def table(self) -> Table:
        rows = [
            [name, str(run.time), format_size(run.peak_bytes)]
            for name, run in (("before", self.before), ("after", self.after))
        ]
        speed = (
            "the same within noise" if self.before.time.overlaps(self.after.time) else f"{self.speedup:.2f}× as fast"
        )
        differs = (
            f"differs by at most {self.largest_difference:.3g}, and by {self.relative_difference:.2g} in relative norm"
        )
        notes = [f"It is {speed}. The output {differs if self.largest_difference else 'is identical'}."]
        notes += ["The device waited for the host."] * (self.before.host_bound or self.after.host_bound)
        title = f"{len(self.replaced)} replaced ({shortened(', '.join(self.replaced), 60)}), on {self.device}"
        return Table(title, ["", "time (95% interval)", "peak memory"], rows, notes)


def replace(model: nn.Module, target: type | str, fn: Function, /, *args: Any, **kwargs: Any) -> Replacement:
    """Makes `fn` the forward of some modules, and compares `model(*args, **kwargs)` before and after, in inference.

    Args:
        target: a class; or a class's name, or a module's, in which `*` stands for anything.
        fn: takes the forward's arguments. If its first parameter is called `module` or `self`, it gets the module too.
    """
    if not isinstance(model, nn.Module) or not callable(fn):
        raise InputError("replace takes a torch.nn.Module, what to replace, a function, and then the model's inputs.")
    if not (tensors := tensors_in((args, kwargs))):
        raise InputError("give the model's inputs after the function, so that the change can be measured.")
    modules = _matching(model, target)
    sites = [_Site(module, fn, _takes_module(fn)) for module in modules.values()]
    device = next(
        (one.device for one in (*tensors, *model.parameters()) if one.device.type != "cpu"), torch.device("cpu")
    )
    if device.type == "meta":
        raise InputError("the model or its inputs are on the meta device, where nothing can be measured.")
    try:
        with _inference(model):
            differences = _differences(model, sites, args, kwargs)
            runs = _timed(model, sites, args, kwargs, device)
    except BaseException:
        _switch(sites, False)
        raise
    _switch(sites, True)
    return Replacement(tuple(modules), device_name(device), runs[0], runs[1], differences[0], differences[1], sites)


def _matching(model: nn.Module, target: Any) -> dict[str, nn.Module]:
    if not isinstance(target, type | str):
        raise InputError(f"target is a {type(target).__name__}; give a class of module, or a name.")
    found = {
        name or "(the model)": module
        for name, module in model.named_modules()
        if (
            isinstance(module, target)
            if isinstance(target, type)
            else target in (name, type(module).__name__) or (name and fnmatchcase(name, target))
        )
    }
    if not found:
        classes = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        raise InputError(f"the model has no module {getattr(target, '__name__', target)}. Its classes are {classes}.")
    return found


def _takes_module(fn: Function) -> bool:
    try:
        return next(iter(inspect.signature(fn).parameters), "") in ("module", "self")
    except (TypeError, ValueError):  # one of torch's own functions
        return False


def _switch(sites: list[_Site], on: bool) -> None:
    for site in sites:
        site.switch(on)


@contextmanager
def _inference(model: nn.Module) -> Iterator[None]:
    """So that no dropout blurs the comparison, and no running statistic moves."""
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def _differences(model: nn.Module, sites: list[_Site], *inputs: Any) -> tuple[float, float]:
    def outputs(on: bool) -> list[Tensor]:
        _switch(sites, on)
        args, kwargs = replica(inputs)
        return [widened(one) for one in tensors_in(model(*args, **kwargs))]

    called: list[None] = []
    before = outputs(False)
    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(site.module.register_forward_pre_hook(lambda *_: called.append(None)))
        after = outputs(True)
    if not called:
        raise CheckError("the model never called those modules on these inputs, so nothing was replaced.")
    if not before or [one.shape for one in before] != [one.shape for one in after]:
        shapes = ([tuple(one.shape) for one in found] for found in (before, after))
        raise CheckError("the model's tensors were {} and would be {}, so nothing was replaced.".format(*shapes))
    old, new = (torch.cat([one.flatten().cpu() * 1.0 for one in found]) for found in (before, after))
    gaps = torch.where((old == new) | (old.isnan() & new.isnan()), 0, (new - old).abs())
    return float(gaps.max()), float(gaps.norm() / old[old.isfinite()].norm().clamp(min=1e-300))


def _timed(model: nn.Module, sites: list[_Site], args: Any, kwargs: Any, device: torch.device) -> list[Run]:
    """In turn, with the host's time included if the device has to wait for it."""

    def staged(on: bool) -> Any:
        _switch(sites, on)
        own_args, own_kwargs = replica((args, kwargs))
        return partial(model, *own_args, **own_kwargs)

    clock, samples = clock_for(device), (list[Sample](), list[Sample]())
    for _ in range(2 * LEAST_ROUNDS):
        for on in (False, True):
            samples[on].append(clock.sample([staged(on)]))
    return [
        Run(
            Estimate.of([sample.device for sample in samples[on][1:]]),
            clock.peak_bytes(partial(staged, on)),
            2 * sum(sample.host_bound for sample in samples[on]) > len(samples[on]),
        )
        for on in (False, True)
    ]
