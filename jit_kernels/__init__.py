"""GPU kernels that are built on first use.

Importing this package compiles and writes nothing. The first import of a family's name, as in
`from jit_kernels import window_partition`, builds that family for the GPU at hand.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jit_kernels.errors import BackendError, CompileError, FallbackWarning, LaunchError

if TYPE_CHECKING:
    from jit_kernels.backends import use
    from jit_kernels.families.window.microsoft import WindowProcess, WindowProcessReverse
    from jit_kernels.families.window.ops import window_merge, window_partition
    from jit_kernels.toolchain.launcher import load

__all__ = [
    "BackendError",
    "CompileError",
    "FallbackWarning",
    "LaunchError",
    "WindowProcess",
    "WindowProcessReverse",
    "load",
    "use",
    "window_merge",
    "window_partition",
]

_HOMES = {
    "backends": ("use",),
    "toolchain.launcher": ("load",),
    "families.window.ops": ("window_merge", "window_partition"),
    "families.window.microsoft": ("WindowProcess", "WindowProcessReverse"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
