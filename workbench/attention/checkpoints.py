"""Lets us wrap the function with which each new `torch.utils.checkpoint` will compute its forward pass again."""

from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint

__all__: list[str] = []

Function = Callable[..., Any]

# Methods, and not `checkpoint` itself, which libraries import by name.
_FRAME: Any = checkpoint._CheckpointFrame
_REENTRANT: Any = checkpoint.CheckpointFunction
_new_frame, _reentrant_forward = _FRAME.__init__, _REENTRANT.forward


def wrap_recomputation(wrap: Callable[[Function], Function] | None) -> None:
    """None gives torch its own methods back."""
    if wrap is None:
        _FRAME.__init__, _REENTRANT.forward = _new_frame, staticmethod(_reentrant_forward)
        return

    def new_frame(frame: Any, recompute: Function, *rest: Any) -> None:
        _new_frame(frame, wrap(recompute), *rest)

    def reentrant_forward(ctx: Any, function: Function, *rest: Any) -> Any:
        return _reentrant_forward(ctx, wrap(function), *rest)

    _FRAME.__init__, _REENTRANT.forward = new_frame, staticmethod(reentrant_forward)
