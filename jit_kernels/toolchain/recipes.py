"""From the arguments of `jk.load` to a recipe, in which equal builds are spelled equally."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jit_kernels.toolchain.interface import Recipe
from jit_kernels.toolchain.sources import snapshot

__all__: list[str] = []


def recipe_for(
    path: str | os.PathLike[str],
    instances: Iterable[str] = (),
    defines: Mapping[str, object] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    flags: Iterable[str] = (),
) -> Recipe:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"jk.load: path names a source file, and cannot be {type(path).__name__}.")
    others, named = [], _listed("include_dirs", include_dirs)
    for flag in (rest := map(str, _listed("flags", flags))):
        if flag.startswith("-I"):  # these headers belong in the snapshot too
            named.append(flag[2:] or next(rest, "."))
        else:
            others.append(flag)
    folders = tuple(Path(folder).expanduser().resolve() for folder in named)
    return Recipe(
        snapshot(Path(path).expanduser(), folders),
        tuple(dict.fromkeys(map(canonical, _listed("instances", instances)))),
        tuple(sorted(_define(name, value) for name, value in (defines or {}).items())),
        folders,
        tuple(others),
    )


def _listed(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | os.PathLike):
        raise TypeError(f"jk.load: {name} is a list; write {name}=[{values!r}].")
    return list(values)


def canonical(name: str) -> str:
    """One spelling for each instance of a template."""
    if not isinstance(name, str) or not re.fullmatch(r"\s*[A-Za-z_][\w:]*\s*(<[^;{}#\n]*>)?\s*", name):
        raise ValueError(f'{name!r} does not name a kernel; write it as in "add" or "add<float, 4>".')
    return re.sub(r"\s*([<>,])\s*", r"\1", " ".join(name.split())).replace(",", ", ")


def _define(name: str, value: object) -> tuple[str, str]:
    text = str(int(value) if isinstance(value, bool) else value)
    if not (isinstance(name, str) and name.isidentifier()) or "\n" in text:
        raise ValueError(f"jk.load: defines maps a macro's name to one line, not {name!r} to {value!r}.")
    return name, text
