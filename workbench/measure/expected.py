"""What a function is checked against: the runs of the reference, and the tolerances that the user gave."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench._util.torch_private import compiled_code_run_eagerly, pytree, storage_id
from workbench.errors import InputError
from workbench.measure.arithmetic import Arithmetic
from workbench.measure.op_accesses import is_dense
from workbench.measure.tensors import clone_tree, tensor_leaves, to_float64

Function = Callable[..., Any]
Inputs = Sequence[Any]
Outputs = dict[str, Tensor]
Prepare = Callable[[Function, Inputs], Callable[[], Any]]
"""Does the untimed setup, and returns the call that counts: the function itself, or its backward."""


def prepare_forward(fn: Function, inputs: Inputs) -> Callable[[], Any]:
    return partial(fn, *inputs)


@dataclass(frozen=True)
class CheckOptions:
    """The keyword arguments of `wb.check`."""

    ulps: float | None = None
    relative: float | None = None
    mutates: Collection[int] = ()
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name != "mutates"):
            tolerance = getattr(self, name)
            if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
                raise InputError(f"{name} is {tolerance!r}; give a number, 0 or more.")

    @property
    def has_atol_or_rtol(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def tolerances(self, dtype: torch.dtype) -> tuple[float, float]:
        """Returns (ulps, relative). The defaults allow a few roundings in 16 bits, and a long sum in 32 or 64."""
        if self.has_atol_or_rtol and self.ulps is None:
            ulps, relative = float("inf"), float("inf")
        elif not (dtype.is_floating_point or dtype.is_complex):
            ulps, relative = 0.0, float("inf")
        else:
            info = torch.finfo(dtype)
            ulps, relative = (4.0, info.eps) if info.bits < 32 else (64.0, 16 * info.eps)
        if self.ulps is not None and ulps:  # the two tolerances scale together unless both are given
            relative *= max(1.0, self.ulps / ulps)
        return ulps if self.ulps is None else self.ulps, relative if self.relative is None else self.relative


@dataclass(frozen=True)
class Run:
    """One call of a function."""

    outputs: Outputs
    aliases: dict[str, int]
    """For each returned tensor that shares memory with an input, that input's position."""


@dataclass(frozen=True)
class Expected:
    """A reference on one set of inputs, against which any number of functions can be checked. Each run is lazy."""

    reference: Function
    inputs: Inputs
    options: CheckOptions
    in_float64: bool
    """If not, the reference is only another implementation, which runs on the inputs as they are."""
    prepare: Prepare = prepare_forward
    write_only: tuple[int, ...] = ()
    """Positions of the inputs that the reference writes without reading. They may hold the answer, so are poisoned."""

    def on(self, inputs: Inputs) -> "Expected":
        """The same reference, on a copy of other inputs."""
        copies = clone_tree(inputs)
        for tensor in map(Tensor.detach, tensor_leaves([copies[position] for position in self.write_only])):
            tensor.copy_(torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor == 0)
        return replace(self, inputs=copies)

    @cached_property
    def exact(self) -> Run:
        if self.in_float64:
            return self.run_in_float64(to_float64)
        return self.run(self.reference, clone_tree(self.inputs))

    @property
    def outputs(self) -> Outputs:
        return self.exact.outputs

    @cached_property
    def native(self) -> Run | None:
        """The reference in the inputs' own dtypes; None if it runs only in float64."""
        if not self.in_float64:
            return self.exact
        try:
            return self.run(_with_own_state(self.reference, Tensor.detach), clone_tree(self.inputs))
        except Exception:
            return None

    def native_output(self, name: str) -> Tensor | None:
        return self._output_of(self.native, name)

    def output_without_float64(self, name: str) -> Tensor | None:
        """As `native_output`, but a reference that widens to float64 by itself gets float32."""
        with suppress(Exception), _Float32ForFloat64():
            return self._output_of(replace(self).native, name)
        return None

    @cached_property
    def in_float64_too(self) -> "Expected":
        return replace(self, in_float64=True)

    def _output_of(self, run: Run | None, name: str) -> Tensor | None:
        output = run.outputs.get(name) if run else None
        return output if output is not None and output.shape == self.outputs[name].shape else None

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """Counts nothing if the reference cannot run while it is watched."""
        in_float64 = self.native is None
        reference = _with_own_state(self.reference, to_float64 if in_float64 else Tensor.detach)
        inputs = _converted(self.inputs, to_float64) if in_float64 else clone_tree(self.inputs)
        with suppress(Exception), compiled_code_run_eagerly():
            call = self.prepare(reference, inputs)
            with Arithmetic() as arithmetic:
                call()
            return arithmetic
        return Arithmetic()

    def run_in_float64(self, convert: Callable[[Tensor], Tensor]) -> Run:
        """`convert` makes the float64 copy of each input, and of each of a module's weights."""
        try:
            return self.run(_with_own_state(self.reference, convert), _converted(self.inputs, convert))
        except RuntimeError as error:
            error.add_note("The reference raised this. It gets float64 copies of the inputs.")
            raise

    def run(self, fn: Function, inputs: Inputs) -> Run:
        return run_of(self.prepare(fn, inputs)(), inputs, self.options.mutates)


def run_reference(
    reference: Function, inputs: Inputs, options: CheckOptions, *, in_float64: bool, prepare: Prepare = prepare_forward
) -> Expected:
    mutates = options.mutates
    if not callable(reference):
        raise InputError(f"reference must be a function of the inputs, not {type(reference).__name__}.")
    if not isinstance(mutates, Collection) or not set(mutates) <= set(range(len(inputs))):
        raise InputError(f"mutates is {mutates!r}; list positions from 0, and there are {len(inputs)} inputs.")
    expected = Expected(reference, inputs, options, in_float64, prepare)
    if not expected.outputs:
        raise InputError(
            "the reference returns no tensor. Return one, or list changed inputs in `mutates`. "
            "A wb.autotune inside an op needs its own."
        )
    for position in mutates:
        poisoned = replace(expected, write_only=(*expected.write_only, position)).on(inputs)
        if all(map(torch.equal, poisoned.outputs.values(), expected.outputs.values())):
            expected = poisoned
    return expected


def run_of(result: Any, inputs: Inputs, mutates: Collection[int]) -> Run:
    """Names the tensors that a call returned and then the inputs that it mutated: "output[0]", "input 1"..."""

    def named(name: str, tree: Any) -> Outputs:
        leaves = pytree.tree_leaves_with_path(tree)
        return {name + pytree.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}

    mutated = {name: t for position in mutates for name, t in named(f"input {position}", inputs[position]).items()}
    returned = {n: t for n, t in named("output", result).items() if all(t is not other for other in mutated.values())}
    outputs = {name: tensor.detach() for name, tensor in (returned | mutated).items()}
    positions = {key: position for position, tree in enumerate(inputs) for key in storage_ids(tensor_leaves(tree))}
    aliases = {name: positions[key] for name in returned for key in storage_ids([outputs[name]]) if key in positions}
    return Run(outputs, aliases)


def storage_ids(tensors: Iterable[Tensor]) -> set[int]:
    return {storage_id(tensor) for tensor in tensors if is_dense(tensor) and tensor.numel()}


def _converted(inputs: Inputs, convert: Callable[[Tensor], Tensor]) -> Any:
    return pytree.tree_map_only(Tensor, lambda t: convert(t).requires_grad_(t.requires_grad), inputs)


def _with_own_state(reference: Function, convert: Callable[[Tensor], Tensor]) -> Function:
    """Lets the reference take inputs of another dtype than its weights, and leaves a module's buffers as they are."""

    def call(*inputs: Any) -> Any:
        with compiled_code_run_eagerly(), _PromoteOnMismatch():
            if not isinstance(reference, nn.Module) or isinstance(reference, torch.jit.ScriptModule | nn.DataParallel):
                return reference(*inputs)
            weights = {name: convert(weight) for name, weight in reference.named_parameters()}
            buffers = {name: convert(buffer).clone() for name, buffer in reference.named_buffers()}
            return torch.func.functional_call(reference, (weights, buffers), inputs)

    return call


class _PromoteOnMismatch(TorchFunctionMode):
    """Repeats in float64 a call that refuses to mix that with narrower floats, such as a closed-over weight's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            dtypes = {tensor.dtype for tensor in tensor_leaves((args, kwargs)) if tensor.is_floating_point()}
            name = getattr(func, "__name__", "")
            in_place = "out" in kwargs or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            if in_place or name == "__setitem__" or len(dtypes) < 2 or torch.float64 not in dtypes:
                raise
        args, kwargs = pytree.tree_map_only(Tensor, _promoted, (args, kwargs))
        return func(*args, **kwargs)


class _Float32ForFloat64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.float() if isinstance(result, Tensor) and result.dtype == torch.float64 else result


def _promoted(tensor: Tensor) -> Tensor:
    """Unlike `to_float64`, it keeps the autograd graph."""
    source = tensor.cpu() if tensor.is_mps else tensor
    return source.double() if tensor.is_floating_point() else source
