"""`wb.check`: is this function right?"""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from workbench.errors import CheckError, InputError
from workbench.measure.deviation import Deviation, deviation
from workbench.measure.tensors import bits, replica, tensors_in, widened
from workbench.tables import Table, Tabular

__all__ = ["check"]

Function = Callable[..., Any]


@dataclass(frozen=True)
class Check(Tabular):
    """A check that passed."""

    outputs: tuple[Deviation, ...]

    @property
    def ulps(self) -> float:
        return max(output.ulps for output in self.outputs)

    @property
    def relative(self) -> float:
        return max(output.relative for output in self.outputs)

    def table(self) -> Table:
        rows = [
            [f"{o.dtype} {o.shape}", f"{o.ulps:.3g}", f"{o.relative:.2g}", _worst(o) if o.ulps else "exact"]
            for o in self.outputs
        ]
        return Table("Check passed", ["output", "ulps", "relative norm", "worst element"], rows)


@dataclass(frozen=True)
class Criteria:
    ulps: float | None = None
    relative: float | None = None
    mutates: Collection[int] = ()

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """By default, room for a few roundings in a narrow type, and for a long sum in a wide one."""
        if not (dtype.is_floating_point or dtype.is_complex):
            ulps, relative = 0.0, float("inf")
        else:
            info = torch.finfo(dtype)
            ulps, relative = (4.0, info.eps) if info.bits < 32 else (64.0, 16 * info.eps)
        if self.ulps is not None and ulps:  # the two limits move together unless both are given
            relative *= max(1.0, self.ulps / ulps)
        return ulps if self.ulps is None else self.ulps, relative if self.relative is None else self.relative


def check(
    fn: Function,
    reference: Function,
    *inputs: Any,
    ulps: float | None = None,
    relative: float | None = None,
    mutates: Collection[int] = (),
) -> Check:
    """Compares `fn(*inputs)` with `reference` on the same inputs in float64, and raises if they differ.

    It also fails on NaN, on a changed input and on output elements that were never written. Both
    functions get copies, so your tensors stay as they are.

    Args:
        ulps: the largest error allowed in any element; 0 demands the exact value.
        relative: the largest ‖output − reference‖ / ‖reference‖ allowed.
        mutates: positions of the inputs that `fn` is meant to change. They are compared like outputs.
    """
    criteria = Criteria(ulps, relative, mutates)
    return compare(fn, expected_of(reference, inputs, mutates, widen=True), inputs, criteria)


def expected_of(
    reference: Function, inputs: Sequence[Any], mutates: Collection[int], widen: bool
) -> list[Tensor]:
    if not callable(reference):
        raise InputError(f"reference must be a function of the inputs, not {type(reference).__name__}.")
    if not set(mutates) <= set(range(len(inputs))):
        raise InputError(f"mutates is {mutates!r}, but there are {len(inputs)} inputs, counted from 0.")
    if widen:
        copies = pytree.tree_map_only(Tensor, lambda t: widened(t).requires_grad_(t.requires_grad), inputs)
    else:
        copies = replica(inputs)
    if not (expected := _outputs(reference, copies, mutates)):
        raise InputError(
            "the reference returns no tensor. Return one, or name the changed inputs in `mutates`."
        )
    return expected


def compare(fn: Function, expected: Sequence[Tensor], inputs: Sequence[Any], criteria: Criteria) -> Check:
    copies = replica(inputs)
    outputs = _outputs(fn, copies, criteria.mutates)
    if (shapes := [tuple(t.shape) for t in outputs]) != (wanted := [tuple(t.shape) for t in expected]):
        raise CheckError(f"the outputs have shapes {shapes}, but the reference's have {wanted}.")
    faults = list(_changed_inputs(inputs, copies, criteria.mutates))
    with _poisoned_allocations():
        poisoned = _outputs(fn, replica(inputs), criteria.mutates)
        poisons = [torch.empty((), dtype=output.dtype, device=output.device) for output in outputs]

    deviations = tuple(deviation(*pair) for pair in zip(outputs, expected, strict=True))
    for number, found in enumerate(deviations):
        name = f"output {number}" if len(outputs) > 1 else "the output"
        ulps, relative = criteria.limits(outputs[number].dtype)
        unwritten = _holds(poisoned[number], poisons[number]) & ~_holds(outputs[number], poisons[number])
        if unwritten.any():
            faults.append(f"{name} was never written in {_places(unwritten)}.")
        elif found.nans:
            faults.append(
                f"{name} is NaN (computed so, or never written) in {_places(outputs[number].isnan())}."
            )
        elif not (found.ulps <= ulps and found.relative <= relative):
            faults.append(
                f"{name} is off by {found.ulps:.3g} ulps of {found.dtype} (limit {ulps:g}), and by "
                f"{found.relative:.2g} in relative norm (limit {relative:.2g}). Worst: {_worst(found)}."
            )
    if faults:
        raise CheckError("\n".join(faults))
    return Check(deviations)


def _outputs(fn: Function, inputs: Sequence[Any], mutates: Collection[int]) -> list[Tensor]:
    returned = tensors_in(fn(*inputs))
    changed = tensors_in([inputs[position] for position in sorted(mutates)])
    others = [tensor for tensor in returned if not any(tensor is one for one in changed)]
    return [tensor.detach() for tensor in (*others, *changed)]


def _changed_inputs(before: Sequence[Any], after: Sequence[Any], mutates: Collection[int]) -> Iterator[str]:
    for position in sorted(set(range(len(before))) - set(mutates)):
        for old, new in zip(tensors_in(before[position]), tensors_in(after[position]), strict=True):
            if (changed := bits(old) != bits(new)).any():
                yield f"input {position} changed in {_places(changed)}. If meant, pass mutates=[{position}]."


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """Fills every new tensor with NaN, or the largest integer: also those made inside a C++ op.

    A fresh tensor often holds the last call's answer, which would hide an unwritten element.
    torch offers the fill as part of its deterministic mode, so this run is apart from the real one.
    """
    mode, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if "torch._dynamo" in sys.modules:  # a compiled function would be compiled again for this mode
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch._C._set_deterministic_algorithms, mode, warn_only=warn_only)
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        stack.callback(
            torch._C._set_deterministic_fill_uninitialized_memory,
            torch._C._get_deterministic_fill_uninitialized_memory(),
        )
        torch._C._set_deterministic_fill_uninitialized_memory(True)
        yield


def _holds(tensor: Tensor, value: Tensor) -> Tensor:
    return bits(tensor) == bits(value)


def _places(mask: Tensor) -> str:
    first = (
        tuple(map(int, torch.unravel_index(mask.flatten().byte().argmax().cpu(), mask.shape)))
        if mask.ndim
        else ()
    )
    return f"{int(mask.sum())} of {mask.numel()} elements, first at {first}"


def _worst(found: Deviation) -> str:
    return f"{found.got:.9g} for {found.expected:.9g} at {found.worst}"
