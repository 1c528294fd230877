"""`wb.replace`: swaps a function in as the forward of some modules, and measures what that changes in the model."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from workbench._util.tables import Table, TableDisplay, ellipsize
from workbench.authoring.output_errors import OutputError, error_size, module_error, nudged, rounding_limit, widened
from workbench.errors import CheckError, InputError
from workbench.measure.backends import record_backends
from workbench.measure.expected import Function
from workbench.measure.machine import device_name
from workbench.measure.tensors import clone_tree, tensor_leaves, to_float64
from workbench.measure.timers import Sample, timer_for
from workbench.measure.timings import MIN_ROUNDS, Estimate, is_emulator
from workbench.memory.sizes import format_size


class _ForwardSwap:
    """Switches one module between its original forward and the replacement. None stands for the class's forward."""

    def __init__(self, module: nn.Module, fn: Function, takes_module: bool) -> None:
        def forward(owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = fn(owner, *args, **kwargs) if takes_module else fn(*args, **kwargs)
            needs_grad = torch.is_grad_enabled() and _requires_grad((args, kwargs, *owner.parameters()))
            if needs_grad and not _requires_grad(result):
                raise RuntimeError(
                    f"what replaces {type(owner).__name__} has no backward, and would cut off its gradients. "
                    "Run under torch.no_grad(), or give it one with wb.define_op."
                )
            return result

        self.module, self.replacement = module, MethodType(forward, module)
        # accelerate's hooks wrap the forward, and keep the real one as `_old_forward`.
        self.attribute = "_old_forward" if "_old_forward" in vars(module) else "forward"
        self.previous = vars(module).get(self.attribute)
        # A cell that is run again must be compared with the model's own code, and not with its last edit.
        self.original = getattr(self.previous, "replaces", self.previous)
        forward.replaces = self.original  # type: ignore[attr-defined]

    def original_forward(self) -> Function:
        return self.original or MethodType(type(self.module).forward, self.module)

    def install(self, forward: Any) -> None:
        vars(self.module).pop(self.attribute, None)
        if forward is not None:
            vars(self.module)[self.attribute] = forward


def _requires_grad(tree: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensor_leaves(tree))


@dataclass(frozen=True)
class Run:
    """The time and memory of one call of the model, before or after a replacement."""

    time: Estimate
    peak_bytes: int
    """The peak of live tensors during the call, above the weights and inputs."""
    host_bound: bool
    """Whether the device had to wait for the host, whose time is then included."""
    backend: str = ""
    """The jit_kernels back end that really ran, or "torch" if none did. Empty in results stored without it."""

    @property
    def emulated(self) -> bool:
        """Whether it ran in the emulator, whose time says nothing about a GPU's."""
        return is_emulator(self.backend)


@dataclass(frozen=True)
class Replacement(TableDisplay):
    """The result of `wb.replace`: what it changed in the model's output, time and memory."""

    replaced: tuple[str, ...]
    """The names of the modules whose forward was replaced."""
    device: str
    before: Run
    after: Run
    largest_difference: float
    """The largest absolute change in any element of the model's outputs."""
    relative_difference: float
    """‖after − before‖ / ‖before‖, over all outputs."""
    _swaps: list[_ForwardSwap] = field(repr=False, compare=False)
    error: str | None = None
    """What is far off, if the replacement changes more than rounding can explain."""

    @property
    def speedup(self) -> float:
        """How many times as fast the whole model runs with the replacement, by median times."""
        return self.before.time.median / self.after.time.median

    def undo(self) -> None:
        """Restores the modules' original forwards, unless they have been replaced again since."""
        for swap in self._swaps:
            if vars(swap.module).get(swap.attribute) is swap.replacement:
                swap.install(swap.original)

    def table(self) -> Table:
        """Lists the time and peak memory before and after, and the difference in output. An error comes first."""
        is_emulated = self.before.emulated or self.after.emulated
        rows = [
            [name, run.backend, "" if is_emulated else str(run.time), format_size(run.peak_bytes)]
            for name, run in (("before", self.before), ("after", self.after))
        ]
        differs = (
            f"differs by at most {self.largest_difference:.3g}, and by {self.relative_difference:.2g} in relative norm"
        )
        notes = [f"The model's output {differs if self.largest_difference else 'is identical'}.", self._verdict()]
        notes += ["The device waited for the host."] * (self.before.host_bound or self.after.host_bound)
        title = f"{len(self.replaced)} replaced ({ellipsize(', '.join(self.replaced), 60)}), on {self.device}"
        headers = ["", "back end", "time (95% interval)", "peak memory"]
        if self.error:
            return Table(f"Far off: {self.error}", headers, rows, [f"{title}.", *notes])
        return Table(title, headers, rows, notes)

    def _verdict(self) -> str:
        if self.error:
            return "A wrong result gets no verdict on speed. The replacement is in the model until you call undo()."
        if self.before.emulated or self.after.emulated:
            return "It ran in the emulator, whose times say nothing about a GPU's: no verdict on speed."
        if self.before.time.overlaps(self.after.time):
            return "Its time is the same within noise."
        return f"It is {self.speedup:.2f}× as fast."


def replace(model: nn.Module, target: type | str, fn: Function, /, *args: Any, **kwargs: Any) -> Replacement:
    """Makes `fn` the forward of some modules, and compares `model(*args, **kwargs)` before and after, in inference.

    The replacement stays in place until the result's `undo()`. If the comparison fails, the model is left as it was.
    It warns if the modules' own outputs, or the model's, change by more than rounding in their dtype can explain.

    Args:
        target: the modules to replace: a class, a class's name, or a module's name, in which `*` is a wildcard.
        fn: takes the forward's arguments. If its first parameter is called `module` or `self`, it gets the module too.
    """
    if not isinstance(model, nn.Module) or not callable(fn):
        raise InputError("replace takes a torch.nn.Module, what to replace, a function, and then the model's inputs.")
    if not (tensors := tensor_leaves((args, kwargs))):
        raise InputError("give the model's inputs after the function, so that the change can be measured.")
    modules = _matching_modules(model, target)
    swaps = [_ForwardSwap(module, fn, _takes_module(fn)) for module in modules.values()]
    device = next(
        (tensor.device for tensor in (*tensors, *model.parameters()) if tensor.device.type != "cpu"),
        torch.device("cpu"),
    )
    if device.type == "meta":
        raise InputError("the model or its inputs are on the meta device, where nothing can be measured.")
    try:
        with _inference(model):
            old, new = _outputs_before_and_after(model, swaps, args, kwargs)
            largest, relative = _differences(old, new)
            errors = _module_errors(model, dict(zip(modules, swaps, strict=True)), args, kwargs)
            error = _far_off_modules(errors) or _far_off_model(model, swaps, errors, old, new, args, kwargs)
            del old, new
            before, after = _time_both(model, swaps, args, kwargs, device)
    except BaseException as failure:
        for swap in swaps:
            swap.install(swap.previous)
        if isinstance(failure, TypeError) and "required positional" in str(failure) and not _takes_module(fn):
            failure.add_note("The function gets the module only if its first parameter is called `module` or `self`.")
        raise
    if error:  # first, since a warning may be set to raise, and then nobody gets a result to undo
        for swap in swaps:
            swap.install(swap.previous)
        warnings.warn(f"the replacement is far off: {error}", stacklevel=2)
    _select_forward(swaps, True)
    return Replacement(tuple(modules), device_name(device), before, after, largest, relative, swaps, error)


def _matching_modules(model: nn.Module, target: Any) -> dict[str, nn.Module]:
    if not isinstance(target, type | str):
        raise InputError(f"target is a {type(target).__name__}; give a class of module, or a name.")
    modules = {
        name or "(the model)": module
        for name, module in model.named_modules()
        if (
            isinstance(module, target)
            if isinstance(target, type)
            else target in (name, type(module).__name__) or (name and fnmatchcase(name, target))
        )
    }
    if not modules:
        classes = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        raise InputError(f"the model has no module {getattr(target, '__name__', target)}. Its classes are {classes}.")
    return modules


def _takes_module(fn: Function) -> bool:
    try:
        return next(iter(inspect.signature(fn).parameters), "") in ("module", "self")
    except (TypeError, ValueError):  # a builtin, such as torch.neg, has no signature
        return False


def _select_forward(swaps: list[_ForwardSwap], replaced: bool) -> None:
    for swap in swaps:
        swap.install(swap.replacement if replaced else swap.original)


@contextmanager
def _inference(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, so that dropout adds no noise and no running statistic is updated."""
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def _outputs(model: nn.Module, *inputs: Any) -> list[Tensor]:
    args, kwargs = clone_tree(inputs)
    return [tensor.clone() for tensor in tensor_leaves(model(*args, **kwargs))]


def _outputs_before_and_after(
    model: nn.Module, swaps: list[_ForwardSwap], *inputs: Any
) -> tuple[list[Tensor], list[Tensor]]:
    calls: list[None] = []
    _select_forward(swaps, False)
    before = _outputs(model, *inputs)
    _select_forward(swaps, True)
    with ExitStack() as hooks:
        for swap in swaps:
            hooks.enter_context(swap.module.register_forward_pre_hook(lambda *_: calls.append(None)))
        after = _outputs(model, *inputs)
    if not calls:
        raise CheckError("the model never called those modules on these inputs, so nothing was replaced.")
    old_types, new_types = ([f"{out.dtype} {tuple(out.shape)}" for out in outs] for outs in (before, after))
    if not before or old_types != new_types:
        raise CheckError(f"the model's outputs were {old_types} and would be {new_types}, so nothing was replaced.")
    return before, after


def _differences(before: list[Tensor], after: list[Tensor]) -> tuple[float, float]:
    """Returns the largest absolute difference and the relative norm of the difference that the replacement makes."""
    old, new = (torch.cat([to_float64(out).flatten().cpu() * 1.0 for out in outs]) for outs in (before, after))
    errors = torch.where((old == new) | (old.isnan() & new.isnan()), 0, (new - old).abs())
    if errors.isnan().any():
        raise CheckError("the model's outputs would have NaN in other places, so nothing was replaced.")
    return float(errors.max()), float(errors.norm() / old[old.isfinite()].norm().clamp(min=1e-300))


def _module_errors(model: nn.Module, swaps: dict[str, _ForwardSwap], *inputs: Any) -> dict[str, OutputError]:
    """Each module's worst error, on the inputs that it gets in the original model.

    So a residual cannot dilute an error, and depth cannot magnify a rounding.
    """
    errors: dict[str, OutputError] = {}

    def compare(name: str, *args: Any, **kwargs: Any) -> Any:
        original = swaps[name].original_forward()
        error = module_error(original, swaps[name].replacement, args, kwargs)
        errors[name] = max(error, errors.get(name, error), key=_severity)
        return original(*args, **kwargs)

    for name, swap in swaps.items():
        swap.install(partial(compare, name))
    _outputs(model, *inputs)
    return errors


def _severity(error: OutputError) -> tuple[bool, float]:
    return error.far_off, error.size


def _far_off_modules(errors: dict[str, OutputError]) -> str | None:
    if not (wrong := [name for name, error in errors.items() if error.far_off]):
        return None
    worst = max(wrong, key=lambda name: errors[name].size)
    others = f" In all, {len(wrong)} of {len(errors)} modules are far off." * (len(wrong) > 1)
    return f"the output of module {worst} {_describe(errors[worst])}{others}"


def _far_off_model(
    model: nn.Module,
    swaps: list[_ForwardSwap],
    errors: dict[str, OutputError],
    old: list[Tensor],
    new: list[Tensor],
    *inputs: Any,
) -> str | None:
    """Finds what no one module shows: small errors that all lean one way, or a side effect that was left out."""

    def size(outputs: list[Tensor]) -> float:  # a rounding can flip an index, to any other
        pairs = [pair for pair in zip(outputs, old, strict=False) if pair[1].is_floating_point()]
        return max((error_size([got], [expected]) for got, expected in pairs), default=0.0)

    limit = max([rounding_limit(old), *(error.limit for error in errors.values())])
    if (changed := size(new)) <= limit:
        return None
    _select_forward(swaps, False)
    nudge = partial(nudged, limit=limit, generator=torch.Generator())
    with ExitStack() as hooks:  # to see how far this model carries an honest rounding in those modules
        for swap in swaps:
            hooks.enter_context(swap.module.register_forward_hook(lambda _, __, output: nudge(output)))
        error = OutputError(changed, widened(limit, size(_outputs(model, *inputs))))
    return f"the model's output {_describe(error)}" if error.far_off else None


def _describe(error: OutputError) -> str:
    return f"has a relative error of {error.size:.3g}, where rounding explains at most {error.limit:.2g}."


def _time_both(model: nn.Module, swaps: list[_ForwardSwap], args: Any, kwargs: Any, device: torch.device) -> list[Run]:
    """Times the model without and with the replacement, alternately. Any wait for the host counts as device time."""

    def prepare(replaced: bool) -> Any:
        _select_forward(swaps, replaced)
        new_args, new_kwargs = clone_tree((args, kwargs))
        return partial(model, *new_args, **new_kwargs)

    timer, samples = timer_for(device), (list[Sample](), list[Sample]())
    ran = (set[str](), set[str]())
    for _ in range(2 * MIN_ROUNDS):
        for replaced in (False, True):
            with record_backends() as seen:
                samples[replaced].append(timer.sample([prepare(replaced)]))
            ran[replaced].update(seen)
        if any(map(is_emulator, ran[False] | ran[True])):  # slow, and its times are not shown
            break
    return [
        Run(
            Estimate.of([sample.device for sample in samples[replaced][1:] or samples[replaced]]),
            timer.peak_bytes(partial(prepare, replaced)),
            2 * sum(sample.host_bound for sample in samples[replaced]) > len(samples[replaced]),
            " + ".join(sorted(ran[replaced])) or "torch",
        )
        for replaced in (False, True)
    ]
