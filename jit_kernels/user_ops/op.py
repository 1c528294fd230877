"""Registers a `Definition` as a torch custom op, with a second op for its backward."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jit_kernels import _torch
from jit_kernels.user_ops.definition import Definition, Function, as_tuple, is_differentiable, name_of

NAMESPACE = "workbench_user"
_BACKWARD = "_backward"


class UserOp(_torch.CustomOpDef):
    """A kernel as a torch op. Call it as you would its function.

    torch.compile keeps graphs on disk by their ops' names. So it sees a name that changes with the definition, and all
    else sees a second op, with the name that the user chose.
    """

    def __init__(self, definition: Definition, name: str | None = None) -> None:
        self.definition, self.name = definition, _private_name(definition)
        self.__name__ = name_of(definition.fn)
        self._positions = {each.name: position for position, each in enumerate(definition.parameters)}
        self._is_mutating = any(each.is_mutated for each in definition.parameters)
        self._leading = len(definition.results) + len(definition.saved)
        self._public: Any = None
        self._register_pair(self, self.name)
        if name:
            self.publish(name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        inputs = self._cast_for_autocast(self.bind(args, keywords))
        if self._is_mutating and torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs):
            raise RuntimeError(
                f"{self.name} changes its inputs in place, so it has no gradient. Call it under torch.no_grad()."
            )
        return _as_returned(self.pick(self.definition.results, inputs))

    def __repr__(self) -> str:
        names = (
            each.name + ("" if each.default is ... else f"={each.default!r}") for each in self.definition.parameters
        )
        return f"<op {self.name}({', '.join(names)})>"

    def __deepcopy__(self, memo: object) -> "UserOp":
        return self

    def bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """The value of every parameter. `inspect` does this too, but torch.compile cannot follow it."""
        parameters = self.definition.parameters
        inputs = [*args, *(keywords.get(each.name, each.default) for each in parameters[len(args) :])]
        if len(args) > len(parameters):
            raise TypeError(f"{self!r} takes {len(parameters)} arguments, but got {len(args)}.")
        for name in keywords:
            if name not in self._positions:
                raise TypeError(f"{self!r} has no parameter `{name}`. To add one, give it with the example inputs.")
            if self._positions[name] < len(args):
                raise TypeError(f"{self!r} got `{name}` twice.")
        for parameter, value in zip(parameters, inputs, strict=True):
            if value is ...:
                raise TypeError(f"{self!r} needs `{parameter.name}`.")
            if value is None and not parameter.type.endswith("?"):
                raise TypeError(f"{self!r}: `{parameter.name}` cannot be None, unless None is its default.")
            if isinstance(value, float | int) and (
                parameter.type.startswith("Tensor")
                or (isinstance(value, float) and parameter.type.startswith("SymInt"))
            ):
                raise TypeError(
                    f"{self!r}: `{parameter.name}` cannot be {type(value).__name__}. It has the type of its example, "
                    f"or else of its default. For a float, give wb.define_op one, as in {parameter.name}=1.0."
                )
        return inputs

    def pick(self, keys: Sequence[int | str], inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """Runs the op, and returns the tensors that `keys` name, as `Definition.results` does."""
        is_private = self._public is None or (torch.compiler.is_compiling() and not _torch.is_exporting())
        new = as_tuple(super().__call__(*inputs) if is_private else self._public(*inputs))
        return tuple(new[key] if isinstance(key, int) else inputs[self._positions[key]] for key in keys)

    def publish(self, name: str) -> None:
        """`name` is "namespace::name". An earlier op of that name keeps working, without it."""
        if owner := getattr(_torch.custom_op_named(name), "owner", None):  # it may be of an exported package's class
            owner._public = None
        elif taken := [each for each in (name, name + _BACKWARD) if _exists(each)]:
            raise ValueError(f"{taken[0]} is another op's name already. Choose another.")
        self.name, self.__name__, self._public = name, name.partition("::")[2], _blank_op()
        self._register_pair(self._public, name)
        self._public.owner = self

    def _register_pair(self, op: Any, name: str) -> None:
        definition, arguments = self.definition, []
        for position, each in enumerate(definition.parameters):
            kind = each.type.replace("Tensor", f"Tensor(a{position}!)") if each.is_mutated else each.type
            arguments.append(f"{kind} {each.name if each.name.isascii() else f'input{position}'}")
        self._register(op, name, arguments, definition.new_tensor_count, definition.run, self._fake)
        if definition.backward:
            arguments[:0] = (f"Tensor leading{position}" for position in range(self._leading))
            backward_op, count = _blank_op(), len(definition.gradient_positions)
            self._register(backward_op, name + _BACKWARD, arguments, count, self._gradients, self._empty_gradients)
            op.register_autograd(partial(self._backward, backward_op), setup_context=self._save)
        elif not self._is_mutating:
            op.register_autograd(self._refuse_backward)

    def _register(
        self, op: Any, name: str, arguments: list[str], count: int, run: Function, run_fake: Function
    ) -> None:
        """Both functions take the inputs as one sequence."""

        def implementation(*inputs: Any) -> Any:
            with self._own_autocast():
                return _as_returned(_unaliased(run(inputs), inputs))

        def fake(*inputs: Any) -> Any:
            with _torch.autocast_disabled():  # as it is when compiled code runs
                return _as_returned(run_fake(inputs))

        _torch.define_custom_op(
            op, name, f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * count)})", implementation
        )
        op.register_fake(fake)

    def _fake(self, inputs: Sequence[Any]) -> list[Tensor]:
        for parameter, value in zip(self.definition.parameters, inputs, strict=True):
            if parameter.is_mutated and value is not None and _torch.inductor_would_misplace_writes_to(value):
                raise RuntimeError(
                    f"{self.name}: `{parameter.name}` is a view whose offset depends on a dynamic size, and "
                    "torch.compile would write to another part of its base. Pass the base and an index, compile with "
                    "dynamic=False, or set torch._inductor.config.enable_auto_functionalized_v2 = False."
                )
        return self.definition.run_fake(inputs)

    def _own_autocast(self) -> AbstractContextManager[Any]:
        """Inputs that were cast are not cast again by torch ops inside the op's functions."""
        return _torch.autocast_disabled() if self.definition.autocast else nullcontext()

    def _cast_for_autocast(self, inputs: list[Any]) -> list[Any]:
        if not (rule := self.definition.autocast):
            return inputs
        cast = []
        for value in inputs:
            if is_differentiable(value) and value.itemsize in (2, 4):
                device = value.device.type
                # Only a memory trace has autocast for meta tensors. torch 2.11 cannot compile the question.
                if (device != "meta" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device):
                    value = value.to(torch.get_autocast_dtype(device) if rule is True else rule)
            cast.append(value)
        return cast

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        new, definition = as_tuple(output), self.definition
        ctx.set_materialize_grads(False)  # or every saved tensor would cost a fill
        ctx.mark_non_differentiable(*(tensor for key, tensor in enumerate(new) if key not in definition.results))
        ctx.results = [(tensor.shape, tensor.dtype, tensor.device) for tensor in new[: len(definition.results)]]
        values = [*(new[int(key)] for key in definition.saved), *inputs]
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))

    def _backward(self, backward_op: Function, ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        values = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grad_outputs, ctx.results, strict=False)
        ]
        values += [
            other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        inputs = values[self._leading :]
        if _is_plain_eager(values):  # an op's results may not alias, so one gradient for two inputs would be copied
            with self._own_autocast():
                gradients = self.definition.run_backward(values[: self._leading], inputs)
        else:
            returned = zip(self.definition.gradient_positions, as_tuple(backward_op(*values)), strict=True)
            gradients = {position: grad for position, grad in returned if is_differentiable(inputs[position])}
        return tuple(gradients.get(position) for position in range(len(inputs)))

    def _refuse_backward(self, *_: Any) -> None:
        raise RuntimeError(f"{self.name} has no autograd formula. To train through it, give wb.define_op `backward=`.")

    def _gradients(self, values: Sequence[Any]) -> list[Tensor]:
        gradients = self.definition.run_backward(values[: self._leading], values[self._leading :])
        return [
            gradients[position] if position in gradients else self._empty_gradient(values, position).zero_()
            for position in self.definition.gradient_positions
        ]

    def _empty_gradients(self, values: Sequence[Any]) -> list[Tensor]:
        return [self._empty_gradient(values, position) for position in self.definition.gradient_positions]

    def _empty_gradient(self, values: Sequence[Any], position: int) -> Tensor:
        """An input that is None gets one with no elements."""
        tensor = values[self._leading + position]
        return values[0].new_empty(0) if tensor is None else tensor.new_empty(tensor.shape)


def _private_name(definition: Definition) -> str:
    """The same in every process, as long as nothing changes that a traced graph depends on."""
    traced = definition.parameters, definition.results, definition.saved, bool(definition.backward), definition.revision
    stem = re.sub(r"^[0-9_]+|_$", "", re.sub(r"[^A-Za-z0-9]+", "_", name_of(definition.fn))) or "op"
    name = f"{NAMESPACE}::{stem}_{hashlib.sha256(ascii(traced).encode()).hexdigest()[:12]}"
    return next(each for each in (f"{name}_{number}" for number in itertools.count(1)) if not _exists(each))


def _exists(name: str) -> bool:
    namespace, _, short_name = name.partition("::")
    return hasattr(getattr(torch.ops, namespace), short_name)


def _blank_op() -> Any:
    return _torch.CustomOpDef.__new__(_torch.CustomOpDef)


def _as_returned(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) if tensors else None


def _unaliased(outputs: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """Contiguous, and sharing memory with nothing, as torch demands of an op's results."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    count = len(tensors)
    for output in map(Tensor.contiguous, outputs):
        tensors.append(output.clone() if any(_torch.shares_storage(output, other) for other in tensors) else output)
    return tensors[count:]


def _is_plain_eager(values: Sequence[Any]) -> bool:
    """Whether nothing traces this backward pass, batches it, or wants its gradient."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if torch.is_grad_enabled() or not _torch.can_skip_dispatcher(*tensors):
        return False
    return not any(map(_torch.is_batched_gradient, tensors))
