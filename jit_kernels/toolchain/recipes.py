"""From the arguments of `jk.load` to a recipe, in which equal builds are spelled equally."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jit_kernels.toolchain.interface import Recipe
from jit_kernels.toolchain.sources import snapshot

__all__: list[str] = []

_TYPES = {
    "torch.float32": "float",
    "torch.float64": "double",
    "torch.bool": "bool",
    "torch.float16": "jk::float16",
    "torch.bfloat16": "jk::bfloat16",  # of floats.h
    **{f"torch.{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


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


def instance_of(template: str, arguments: Iterable[object]) -> str:
    """An argument is a dtype, a number, or C++ as text."""
    return f"{template}<{', '.join(_spelled(argument) for argument in arguments)}>"


def with_constants(recipe: Recipe, constants: Mapping[str, object]) -> Recipe:
    """A value that the source sets itself is replaced there, since a macro from outside would lose to it."""
    main, defines = recipe.sources[0], dict(recipe.defines)
    text = main.text
    for name, value in (_define(name, _spelled(value)) for name, value in constants.items()):
        if not any(re.search(rf"\b{name}\b", source.text) for source in recipe.sources):
            raise ValueError(f"{main.origin.name} has no constant called {name}.")
        macro = rf"^[ \t]*#[ \t]*define[ \t]+{name}(?=\s)"
        constant = rf"\b(?:constexpr|JK_CONSTANT)\b[^;(){{}}]*?\b{name}\s*="
        setting = rf"(?m)({macro}).*|({constant})[^;,\n]*"
        text, count = re.subn(setting, lambda found, value=value: f"{found[1] or found[2]} {value}", text)  # type: ignore[misc]
        if not count or name in defines:
            defines[name] = value
    return recipe._replace(
        sources=(main._replace(text=text), *recipe.sources[1:]), defines=tuple(sorted(defines.items()))
    )


def _spelled(value: object) -> str:
    return _TYPES.get(str(value)) or (str(value).lower() if isinstance(value, bool) else str(value))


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
