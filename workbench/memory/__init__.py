"""What the card can hold. Importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.memory.allocator import configure_allocator
    from workbench.memory.devices import capacity
    from workbench.memory.offload import Offloader
    from workbench.memory.paging import PagingWatch
    from workbench.memory.tiling import decide_tiling, should_tile

__all__ = ["Offloader", "PagingWatch", "capacity", "configure_allocator", "decide_tiling", "should_tile"]

_HOMES = {
    "Offloader": "offload",
    "PagingWatch": "paging",
    "capacity": "devices",
    "configure_allocator": "allocator",
    "decide_tiling": "tiling",
    "should_tile": "tiling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
