"""The candidates that every suite measures ours against."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.measure.machine import default_device

__all__ = ["can_compile", "peers"]


def can_compile() -> bool:
    """Whether torch.compile is a peer here. It needs Triton, and on a CPU would take minutes to build."""
    from torch.utils._triton import has_triton

    return default_device().type == "cuda" and has_triton()


def peers(eager: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """`eager`, and where there is one, torch.compile's version of it for the one shape that it will see."""
    if not can_compile():
        return {"eager": eager}
    torch.compiler.reset()  # past eight shapes of one function, torch.compile would give up
    return {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}
