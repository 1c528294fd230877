"""Check a kernel, measure it, put it in a model and report on it. Importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench import attention, hazards, memory, traffic, vae
    from workbench.measure.accuracy import check
    from workbench.measure.benchmark import bench
    from workbench.measure.resources import resources
    from workbench.patches import patch

__all__ = ["attention", "bench", "check", "hazards", "memory", "patch", "resources", "traffic", "vae"]

_TOPICS = ("attention", "hazards", "memory", "traffic", "vae")
_HOMES = {
    "bench": "measure.benchmark",
    "check": "measure.accuracy",
    "patch": "patches",
    "resources": "measure.resources",
}


def __getattr__(name: str) -> Any:
    if name in _TOPICS:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
