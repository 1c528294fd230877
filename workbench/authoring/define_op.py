"""`wb.define_op`: checks a kernel, and wraps it as a torch op that autograd, torch.compile and torch.export accept."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from jit_kernels.internal import USER_OP_NAMESPACE, Definition, Parameter, UserOp, op_definition
from workbench.authoring.fingerprint import Fingerprint
from workbench.authoring.op_example import Example, describe
from workbench.authoring.op_parameters import parameters_of
from workbench.errors import CheckError, InputError
from workbench.measure.check import Check, check
from workbench.measure.expected import CheckOptions, Function
from workbench.measure.tensors import clone_tree, seeded_grad_output

EXAMPLES: WeakKeyDictionary[UserOp, Example] = WeakKeyDictionary()
"""What each op was checked on, for the test that `wb.export` writes."""

_NAME = re.compile(r"(?:([A-Za-z]\w*)::)?([A-Za-z]\w*)", re.ASCII)


def define_op(
    fn: Function,
    reference: Function,
    *example: Any,
    backward: Function | None = None,
    name: str | None = None,
    saved: int = 0,
    mutates: Collection[int | str] = (),
    autocast: bool | torch.dtype = False,
    ulps: float | None = None,
    relative: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    **keywords: Any,
) -> Function:
    """Checks `fn` against `reference` on the example inputs, and returns it as a torch custom op.

    `fn` gets contiguous tensors that are aligned to 16 bytes, and returns a tensor or a tuple of them. torch.compile
    takes their shapes and dtypes from the reference.

    Args:
        example, keywords: the arguments of one call: tensors, None, numbers, booleans, text, dtypes and tuples of ints.
        backward: takes a gradient for each result, the saved tensors, and then the inputs. It returns a gradient for
            each input that is a floating-point tensor, and is checked against autograd through the reference.
        name: "namespace::name", under which `torch.ops` and a `torch.export` file know it.
        saved: how many of the last tensors that `fn` and `reference` return are for `backward`, and not results.
        mutates: the names or positions of the inputs that `fn` changes in place. Such an op has no backward.
        autocast: under `torch.autocast`, cast floating-point inputs to its dtype if True, or else to this dtype.
        ulps, relative, atol, rtol: as in `wb.check`.
    """
    if not any(isinstance(value, Tensor) for value in (*example, *keywords.values())):
        raise InputError("give example inputs after the reference, as in wb.define_op(fn, reference, x).")
    functions = [fn, reference] + ([] if backward is None else [backward])
    if not all(map(callable, functions)):
        raise InputError("fn, reference and backward must be functions.")
    _refuse_bad_options(name, saved, autocast, bool(mutates), backward is not None)
    parameters, inputs = parameters_of(functions, example, keywords, mutates)
    layout = _layout(fn, reference, parameters, inputs, saved)
    op = UserOp(Definition(fn, reference, parameters, *layout, backward, autocast, Fingerprint(reference).digest))

    mutated = [position for position, parameter in enumerate(parameters) if parameter.is_mutated]
    options = CheckOptions(ulps, relative, mutated, atol, rtol)
    errors = [_check_op(op, values, options, case) for case, values in _cases(parameters, inputs)]
    if name is not None:  # only now, so that a wrong op never takes the name from a right one
        try:
            op.publish(name := name if "::" in name else f"{USER_OP_NAMESPACE}::{name}")
        except ValueError as error:
            raise InputError(str(error)) from None
    result_error, gradient_error = map(max, zip(*errors, strict=True))
    EXAMPLES[op] = Example([describe(value) for value in inputs], result_error, gradient_error, options, name)
    return op


def _refuse_bad_options(name: Any, saved: Any, autocast: Any, mutates: bool, has_backward: bool) -> None:
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f'name is {name!r}; write it as in "my_kernels::rms_norm", in letters, digits and _.')
    if type(saved) is not int or saved < 0:
        raise InputError(f"saved is {saved!r}; give the number of tensors that fn returns for backward.")
    if not (isinstance(autocast, bool) or (isinstance(autocast, torch.dtype) and autocast.is_floating_point)):
        raise InputError(f"autocast is {autocast!r}; give True, or a dtype such as torch.float32.")
    if mutates and has_backward:
        raise InputError("torch allows no backward for an op that mutates. For training, return new tensors.")
    if mutates and autocast:
        raise InputError("an op that mutates cannot follow autocast: it would change a copy, and not your tensor.")


def _layout(
    fn: Function, reference: Function, parameters: Sequence[Parameter], inputs: Sequence[Any], saved: int
) -> tuple[tuple[int | str, ...], tuple[int | str, ...]]:
    """The `results` and `saved` of a `Definition`. A mutated input, or a result that is also saved, is not copied."""
    copies = [op_definition.dense(value) for value in clone_tree(inputs)]
    with torch.no_grad():
        expected = op_definition.call(reference, parameters, clone_tree(inputs))
        returned = op_definition.call(fn, parameters, copies)
    if not all(isinstance(value, Tensor) for value in expected):
        raise InputError("the reference must return a tensor or a tuple of them, as an op does.")
    if len(returned) != len(expected) or not all(isinstance(value, Tensor) for value in returned):
        count = f"{len(expected)} tensor{'s' * (len(expected) != 1)}"
        hint = " The reference returns the saved tensors too." * bool(saved)
        raise CheckError(f"{op_definition.name_of(fn)} must return {count}, as the reference does.{hint}")
    if saved and saved >= len(returned):
        raise InputError(f"saved is {saved}, but fn returns {len(returned)} in all. Return the results, then those.")
    if [value.dtype for value in returned] != (dtypes := [value.dtype for value in expected]):
        raise CheckError(f"the reference returns {dtypes}, and fn must return the same.")

    mutated = {id(copy): each.name for each, copy in zip(parameters, copies, strict=True) if each.is_mutated}
    new: list[Tensor] = []
    layout: list[int | str] = []
    for position, value in enumerate(returned):
        earlier = [key for key, tensor in enumerate(new) if tensor is value and position >= len(returned) - saved]
        layout.append(mutated.get(id(value)) or next(iter(earlier), len(new)))
        new += [value] * (layout[-1] == len(new))
    return tuple(layout[: len(layout) - saved]), tuple(layout[len(layout) - saved :])


def _cases(parameters: Sequence[Parameter], inputs: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """The example, and the example without each tensor whose default is None."""
    yield "", inputs
    for position, parameter in enumerate(parameters):
        if parameter.default is None and isinstance(inputs[position], Tensor):
            yield f"with {parameter.name}=None, ", [*inputs[:position], None, *inputs[position + 1 :]]


def _check_op(op: UserOp, inputs: Sequence[Any], options: CheckOptions, case: str) -> tuple[float, float]:
    """Returns the relative errors of the results and of the gradients."""
    definition = op.definition

    def reference(*values: Any) -> tuple[Any, ...]:
        return op_definition.call(definition.reference, definition.parameters, values)

    def all_returned(*values: Any) -> tuple[Any, ...]:
        """With the saved tensors, which a call of the op does not show."""
        with torch.no_grad():
            return op.pick((*definition.results, *definition.saved), values)

    def reference_results(*values: Any) -> tuple[Any, ...]:
        return reference(*values)[: len(definition.results)]

    detached = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
    results = _check(f"{case}the result", all_returned, reference, detached, options)
    if not definition.backward:
        return results.relative, 0.0
    mine, theirs = (partial(_gradients, fn, definition.parameters) for fn in (op, reference_results))
    try:
        return results.relative, _check(f"{case}the gradient", mine, theirs, detached, options).relative
    except (CheckError, TypeError) as error:
        error.add_note(_how_backward_is_called(definition))
        raise


def _how_backward_is_called(definition: Definition) -> str:
    leading = [f"grad{number}" for number in range(len(definition.results))]
    leading += [f"saved{number}" for number in range(len(definition.saved))]
    call = f"backward({', '.join([*leading, *(each.name for each in definition.parameters)])})"
    hint = " If the last results are only for backward, count them in `saved=`." * (len(definition.results) > 1)
    return f"It is called as {call}.{hint}"


def _gradients(fn: Function, parameters: Sequence[Parameter], *inputs: Any) -> dict[str, Tensor]:
    args = [value.detach().requires_grad_() if op_definition.is_differentiable(value) else value for value in inputs]
    with torch.enable_grad():
        outputs = op_definition.as_tuple(fn(*args))
    pairs = [(out, seeded_grad_output(seed, out)) for seed, out in enumerate(outputs) if out.requires_grad]
    if not pairs:
        raise InputError("no result of the reference depends on a floating-point input, so there is no backward.")
    leaves = {
        each.name: arg for each, arg in zip(parameters, args, strict=True) if op_definition.is_differentiable(arg)
    }
    results, grads = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(results, list(leaves.values()), grads, materialize_grads=True)
    return dict(zip(leaves, gradients, strict=True))


def _check(what: str, fn: Function, reference: Function, inputs: Sequence[Any], options: CheckOptions) -> Check:
    try:
        return check(fn, reference, *inputs, **vars(options))
    except op_definition.ReturnError as error:
        raise CheckError(str(error)) from None
    except CheckError as error:
        raise CheckError(f"{what} is wrong: {error}") from None
