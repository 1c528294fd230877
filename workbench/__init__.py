"""Check a kernel, measure it, put it in a model and report on it. Importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench import attention, hazards, memory, traffic, vae
    from workbench.authoring.ops import define_op
    from workbench.authoring.replacing import replace
    from workbench.authoring.tuning import tune
    from workbench.measure.accuracy import check
    from workbench.measure.benchmark import bench
    from workbench.measure.resources import resources
    from workbench.patches import patch

__all__ = [
    "attention",
    "bench",
    "check",
    "define_op",
    "hazards",
    "memory",
    "patch",
    "replace",
    "resources",
    "traffic",
    "tune",
    "vae",
]

_TOPICS = ("attention", "hazards", "memory", "traffic", "vae")
_HOMES = {
    "bench": "measure.benchmark",
    "check": "measure.accuracy",
    "define_op": "authoring.ops",
    "patch": "patches",
    "replace": "authoring.replacing",
    "tune": "authoring.tuning",
    "resources": "measure.resources",
}


def __getattr__(name: str) -> Any:
    if name in _TOPICS:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext workbench` gives the `%%kernel` cell."""
    from workbench.magic import KernelMagics

    shell.register_magics(KernelMagics)


def __dir__() -> list[str]:
    return __all__
