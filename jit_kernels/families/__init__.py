"""The kernels that we ship, one folder a family."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jit_kernels.families.family import Family

__all__: list[str] = []

NAMES = ("window", "adaln", "rope", "softmax", "group_norm")


def family_called(name: str) -> "Family":
    """Without building it."""
    family: Family = import_module(f"{__name__}.{name}.plan").FAMILY
    return family
