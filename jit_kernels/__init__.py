"""GPU kernels that are built on first use.

Importing this package compiles and writes nothing. The first import of a family's name, as in
`from jit_kernels import window_partition`, builds that family for the GPU at hand.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jit_kernels.errors import BackendError, CompileError, FallbackWarning, LaunchError

if TYPE_CHECKING:
    from jit_kernels.backends import use
    from jit_kernels.families.adaln.ops import adaln, rms_adaln
    from jit_kernels.families.group_norm.ops import group_norm, group_statistics
    from jit_kernels.families.rope.comfy import (
        rms_rope,
        rms_rope1,
        rms_rope1_,
        rms_rope_,
        rms_rope_split_half,
        rms_rope_split_half1,
        rms_rope_split_half1_,
        rms_rope_split_half_,
    )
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
    "adaln",
    "group_norm",
    "group_statistics",
    "load",
    "rms_adaln",
    "rms_rope",
    "rms_rope1",
    "rms_rope1_",
    "rms_rope_",
    "rms_rope_split_half",
    "rms_rope_split_half1",
    "rms_rope_split_half1_",
    "rms_rope_split_half_",
    "use",
    "window_merge",
    "window_partition",
]

_HOMES = {
    "backends": ("use",),
    "toolchain.launcher": ("load",),
    "families.window.ops": ("window_merge", "window_partition"),
    "families.window.microsoft": ("WindowProcess", "WindowProcessReverse"),
    "families.adaln.ops": ("adaln", "rms_adaln"),
    "families.group_norm.ops": ("group_norm", "group_statistics"),
    "families.rope.comfy": tuple(name for name in __all__ if name.startswith("rms_rope")),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
