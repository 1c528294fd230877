"""Calls a kernel's launcher with the choice of constants that was tuned for its inputs."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import ne, sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jit_kernels.user_ops.definition import ALIGNMENT, Function, name_of

Choice = Mapping[str, Any]
_MAX_SHAPES = 4096
_SIZE, _DTYPE = re.compile(r"<=(\d+)(?:, )?"), re.compile(r"\w+\[")


class Dispatcher:
    """Calls `choose` once for each new shape of the inputs. Later calls cost one lookup."""

    def __init__(self, fn: Function, names: Iterable[str], constraints: Sequence[Function]) -> None:
        """`names` are those of the tuned keywords."""
        self.fn, self.constraints, self.__name__ = fn, [Constraint(each) for each in constraints], name_of(fn)
        self._names, self._choices = frozenset(names), dict[Hashable, Choice]()
        with suppress(ValueError):  # a built-in function may have no signature
            parameters = inspect.signature(fn).parameters.values()
            self.__signature__ = inspect.Signature([each for each in parameters if each.name not in self._names])

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        key = (*map(_exact, args), *keywords, *map(_exact, keywords.values()))
        if (choice := self._choices.get(key)) is None:
            if not self._names.isdisjoint(keywords):
                raise TypeError(f"{min(self._names & keywords.keys())} is tuned. To set it yourself, call `.fn`.")
            if len(self._choices) >= _MAX_SHAPES:
                self._choices.clear()
            choice = self._choices[key] = self.choose(args, keywords)
        return self.fn(*args, **keywords, **choice)

    def choose(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Choice:
        raise NotImplementedError

    def _range_of(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        """It is the same whether an input comes by position, by name or as its default."""
        with suppress(AttributeError, TypeError):  # no signature; or a mistake, which the call itself will name
            (bound := self.__signature__.bind(*args, **keywords)).apply_defaults()
            args, keywords = bound.args, bound.kwargs
        return size_range(args, keywords)


class Constraint:
    """A function whose parameters are named after tuned keywords, or after the inputs."""

    def __init__(self, function: Function) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function, self._takes_all = function, any(each.kind == each.VAR_KEYWORD for each in parameters)
        self.names = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.required = [each.name for each in parameters if each.name in self.names and each.default is each.empty]

    def __call__(self, values: Mapping[str, Any]) -> bool:
        if missing := [name for name in self.required if name not in values]:
            raise TypeError(f"a constraint takes `{missing[0]}`, which is none of: {', '.join(values)}.")
        return bool(self.function(**(values if self._takes_all else {n: values[n] for n in self.names if n in values})))


def allowed_for(
    fn: Function, constraints: Sequence[Constraint], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Callable[[Choice], bool]:
    """Tells whether a choice meets every constraint, for one call of `fn`."""
    inputs: dict[str, Any] = {}
    if constraints:
        (bound := inspect.signature(fn).bind_partial(*args, **keywords)).apply_defaults()
        inputs = bound.arguments
    return lambda choice: all(constraint({**inputs, **choice}) for constraint in constraints)


class Winner(NamedTuple):
    """The choice for one card and one range of sizes."""

    card: str
    """Empty if the choice was only checked, with no GPU."""
    inputs: str
    """The range, as in "bfloat16[<=4096, <=1024 %16]"."""
    choice: Choice


class Pretuned(Dispatcher):
    """Never tunes: it takes the winner whose inputs and card are most like the call's."""

    def __init__(self, fn: Function, winners: Sequence[Winner], constraints: Sequence[Function] = ()) -> None:
        super().__init__(fn, winners[0].choice, constraints)
        self.winners = winners

    def choose(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Choice:
        card, inputs = card_of([*args, *keywords.values()]), self._range_of(args, keywords)

        def distance(winner: Winner) -> tuple[bool, bool, bool, int]:
            """What can make a choice wrong counts before what can make it slow."""
            both = inputs, winner.inputs
            dtypes, layouts = map(dtypes_in, both), (_SIZE.sub("", each) for each in both)
            mine, its = ([int(size).bit_length() - 1 for size in _SIZE.findall(each)] for each in both)
            doublings = sum(map(abs, map(sub, mine, its))) if len(mine) == len(its) else abs(sum(mine) - sum(its))
            return ne(*dtypes), ne(*layouts), winner.card != card, doublings

        is_allowed = allowed_for(self.fn, self.constraints, args, keywords)
        if not (allowed := [winner for winner in self.winners if is_allowed(winner.choice)]):
            raise ValueError(
                f"{self.__name__} was tuned for no choice that meets its constraints for ({inputs}). Its author can "
                "call the op on such inputs, and export it again."
            )
        return min(allowed, key=distance).choice


def card_of(values: Iterable[Any]) -> str:
    """The name of the GPU that holds these tensors; empty if none does."""
    for tensor in (value for value in _flat(values) if isinstance(value, Tensor)):
        if tensor.is_cuda or tensor.is_mps:
            return torch.cuda.get_device_name(tensor.device) if tensor.is_cuda else torch.backends.mps.get_name()
    return ""


def size_range(args: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """Describes the calls that share a winner, as in "bfloat16[<=4096, <=1024 %16], causal=True"."""
    named = (f"{name}={_range(value)}" for name, value in sorted(keywords.items()) if not isinstance(value, float))
    return ", ".join([*(_range(value) for value in args if not isinstance(value, float)), *named])


def dtypes_in(inputs: str) -> set[str]:
    """Those of a range's tensors."""
    return set(_DTYPE.findall(inputs))


def _range(value: Any) -> str:
    """Sizes round up to a power of two. What divides a row's length decides how wide a load can be."""
    if isinstance(value, Tensor):
        row = f" %{min(ALIGNMENT, length & -length)}" if value.ndim and (length := value.shape[-1]) else ""
        layout = " strided" * (not value.is_contiguous()) + " misaligned" * bool(value.data_ptr() % ALIGNMENT)
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(_range, value.shape))}{row}]{layout}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_range, value))})"
    if type(value) is int:
        return f"<={1 << (value - 1).bit_length()}" if value > 0 else str(value)
    return repr(value) if isinstance(value, bool | str | torch.dtype | None) else type(value).__name__


def _exact(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device, value.stride(), value.data_ptr() % ALIGNMENT
    if isinstance(value, tuple | list):
        return tuple(map(_exact, value))
    return value if isinstance(value, int | str | torch.dtype) else type(value)


def _flat(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, tuple | list) else (value,)
