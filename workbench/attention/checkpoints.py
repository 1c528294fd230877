"""How `torch.utils.checkpoint` computes a forward pass again: to wrap that, and to tell when it is happening."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint

__all__: list[str] = []

Function = Callable[..., Any]

# Methods, and not `checkpoint` itself, which libraries import by name. Each takes the function second.
_METHODS = ((checkpoint._CheckpointFrame, "__init__"), (checkpoint.CheckpointFunction, "forward"))
_wrap: Callable[[Function], Function] | None = None
_replaced: dict[type, tuple[Any, Any]] = {}
"""By class: what we found there, and what we put."""


def wrap_recomputation(wrap: Callable[[Function], Function] | None) -> None:
    """For checkpoints made from now on. None gives torch its methods back, unless someone has since wrapped ours."""
    global _wrap
    _wrap = wrap
    for cls, name in _METHODS:
        if wrap is not None and cls not in _replaced:
            found, ours = vars(cls)[name], _wrapping(getattr(cls, name))
            _replaced[cls] = found, staticmethod(ours) if isinstance(found, staticmethod) else ours
            setattr(cls, name, _replaced[cls][1])
        elif wrap is None and cls in _replaced and vars(cls)[name] is _replaced[cls][1]:
            setattr(cls, name, _replaced.pop(cls)[0])


def _wrapping(method: Function) -> Function:
    def wrapped(first: Any, function: Function, *rest: Any) -> Any:
        return method(first, wrap(function) if (wrap := _wrap) else function, *rest)

    return wrapped


def recomputing() -> bool:
    """Whether this thread is inside either kind's second forward pass."""
    node: Any = torch._C._current_autograd_node()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if node is None:
        return False
    reentrant = isinstance(node, checkpoint.CheckpointFunction._backward_cls)  # type: ignore[attr-defined]
    return reentrant or (hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__)
