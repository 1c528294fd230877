"""`wb.resources`: what each kernel of a source uses on each kind of GPU. It needs compilers, and no GPU."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module

from jit_kernels import BackendError, backends
from jit_kernels.families import NAMES
from jit_kernels.toolchain.interface import Recipe
from jit_kernels.toolchain.recipes import recipe_for
from workbench.errors import InputError
from workbench.tables import Table, Tabular

__all__ = ["resources"]

TARGETS = ("sm_80", "sm_90", "sm_120", "gfx90a", "gfx942", "gfx1100", "gfx1200", "gfx1201")


@dataclass(frozen=True)
class Row:
    target: str
    kernel: str
    registers: int
    shared_bytes: int
    scratch_bytes: int
    spilled_bytes: int
    load_widths: tuple[int, ...]


@dataclass(frozen=True)
class Resources(Tabular):
    source: str
    rows: tuple[Row, ...]
    left_out: dict[str, str]
    """The reason, for each target that has no compiler here."""

    def table(self) -> Table:
        headers = ["kernel", "target", "registers", "shared B", "scratch B", "spilled B", "global loads, B"]
        rows = [
            [row.kernel, row.target]
            + [str(n) for n in (row.registers, row.shared_bytes, row.scratch_bytes, row.spilled_bytes)]
            + [", ".join(map(str, row.load_widths))]
            for row in sorted(self.rows, key=lambda row: row.kernel)
        ]
        notes = [] if rows else ["There is no kernel to compile. Name a template's instances to see them."]
        for reason in dict.fromkeys(self.left_out.values()):
            targets = [target for target, why in self.left_out.items() if why == reason]
            notes.append(f"Not compiled for {', '.join(targets)}: {reason}")
        return Table(f"{self.source}, as compiled", headers, rows, notes)


def resources(
    source: str | os.PathLike[str],
    targets: Iterable[str] = (),
    *,
    instances: Iterable[str] = (),
    defines: Mapping[str, object] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    flags: Iterable[str] = (),
) -> Resources:
    """Registers, shared memory, spills and load widths, by kernel and target.

    Args:
        source: a CUDA or HIP file, or the name of one of our families.
        targets: such as "sm_90" or "gfx942". By default, those of `TARGETS` that have a compiler here.
        instances, defines, include_dirs, flags: as in `jk.load`.
    """
    named = [targets] if isinstance(targets, str) else list(targets)
    toolchains, left_out = {}, {}
    try:
        recipe = (
            _family(str(source)) if source in NAMES else recipe_for(source, instances, defines, include_dirs, flags)
        )
        for target in named or TARGETS:
            try:
                toolchains[target] = backends.toolchain_for(target)
            except BackendError as error:
                left_out[target] = str(error)
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None
    if recipe.sources[0].origin.suffix == ".metal":
        raise InputError(f"{source} is Metal, whose compiler tells none of this. Pass a CUDA or HIP source.")
    if left_out and (named or not toolchains):
        raise InputError(" ".join(dict.fromkeys(left_out.values())))
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        usages = compilers.map(lambda toolchain: toolchain.usage(recipe), toolchains.values())
        rows = tuple(Row(target, *usage) for target, found in zip(toolchains, usages, strict=True) for usage in found)
    return Resources(os.path.basename(source), rows, left_out)  # noqa: PTH119


def _family(name: str) -> Recipe:
    recipe: Recipe = import_module(f"jit_kernels.families.{name}.plan").FAMILY.kernels._recipes[".cu"]
    return recipe
