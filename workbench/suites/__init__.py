"""Each kernel family beside its peers and the ceiling, on the shapes of real models: `workbench bench`."""

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

from jit_kernels.families import NAMES
from workbench.errors import InputError

if TYPE_CHECKING:
    from workbench.measure.timings import Benchmark

__all__: list[str] = []


def run(families: tuple[str, ...]) -> Iterator["Benchmark"]:
    if unknown := [family for family in families if family not in NAMES]:
        raise InputError(f"there is no kernel family {unknown[0]!r}; choose from: {', '.join(NAMES)}.")
    for family in dict.fromkeys(families or NAMES):
        yield from import_module(f"{__name__}.{family}").benchmarks()
