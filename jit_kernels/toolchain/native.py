"""Builds a C++ kernel source into a library with the C interface of `entry.h`, and opens it."""

import ctypes
import os
import re
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from jit_kernels.errors import LaunchError
from jit_kernels.toolchain import cache
from jit_kernels.toolchain.declarations import Declaration, find_kernels
from jit_kernels.toolchain.diagnostics import explain
from jit_kernels.toolchain.interface import Function, Library, Recipe, Shape
from jit_kernels.toolchain.programs import BuildFailure
from jit_kernels.toolchain.signature import Parameter, Signature
from jit_kernels.toolchain.sources import Source, snapshot

__all__: list[str] = []

_HEADER = struct.Struct("=Qii3I3II")  # jk::entry::Launch
_LINE_MARKER = re.compile(r'^#(?:line)? \d+ "((?:\\.|[^"\\\n])+)"', re.MULTILINE)
_COMPILER_VARIABLES = re.compile(r"NVCC_\w+|HIPCC_\w+|CPATH|CPLUS_INCLUDE_PATH|INCLUDE|_?CL_?")
# torch turns these off for its own headers' sake. A kernel that nvcc builds should build here.
_HALF_OPERATORS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")


class _Parameter(ctypes.Structure):
    _fields_ = (
        ("scalar", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("alignment", ctypes.c_int),
        ("pointer", ctypes.c_bool),
        ("writable", ctypes.c_bool),
    )


class NativeToolchain(ABC):
    """Subclasses are frozen dataclasses, whose fields go into the cache key."""

    name: ClassVar[str]
    device_type: ClassVar[str]

    @abstractmethod
    def preprocess(self, source: Path, flags: Sequence[str]) -> str: ...

    @abstractmethod
    def compile(self, entry: Path, flags: Sequence[str]) -> Path: ...

    def build(self, recipe: Recipe) -> Library:
        variables = sorted(item for item in os.environ.items() if _COMPILER_VARIABLES.fullmatch(item[0]))
        # This package's own code decides flags and glue, so it is part of the key too.
        ours = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*")) if path.is_file()]
        key = (self, recipe, variables, ours, torch.__version__, torch.version.git_version)
        origin = recipe.sources[0].origin
        try:
            product = cache.fetch(f"{origin.parent.name}_{origin.stem}", key, partial(self._build_in, recipe))
        except BuildFailure as failure:
            raise explain(str(failure), recipe.sources, str(self)) from None
        return self._open(product)

    def _build_in(self, recipe: Recipe, folder: Path) -> cache.Product:
        (glue,) = snapshot(Path(__file__).with_name("entry.h"))
        glue = Source(glue.origin, "entry.h", glue.text)
        for source in (*recipe.sources, glue):
            source.write(folder)
        lines = [f"#undef __CUDA_NO_{name}__" for name in _HALF_OPERATORS]
        # Our glue comes first, out of reach of the user's macros.
        lines += ['#include "entry.h"', *(f"#define {name} {value}" for name, value in recipe.defines)]
        lines += [f'#include "{recipe.sources[0].name}"']
        entry = folder / "entry.cu"
        entry.write_text("\n".join(lines) + "\n", "utf-8")

        flags = [*(f"-I{path}" for path in recipe.include_dirs), *recipe.flags]
        text = self.preprocess(entry, flags)
        declarations = find_kernels(text)
        counts = Counter(kernel.name for kernel in declarations)
        names = [kernel.name for kernel in declarations if not kernel.template and counts[kernel.name] == 1]
        names += [name for name in recipe.instances if name not in names]
        lines += [
            "const jk_kernel jk_kernels[] = {",
            *(f"    jk_describe(&::{name})," for name in names),
            "    {}};",
        ]
        entry.write_text("\n".join(lines) + "\n", "utf-8")

        facts = {"names": names, "declarations": declarations}
        copied = {source.origin for source in (*recipe.sources, glue)}
        return cache.Product(self.compile(entry, flags), facts, _files_read(text) - copied)

    def _open(self, product: cache.Product) -> Library:
        library = ctypes.CDLL(str(product.library))
        library.jk_parameters.restype = ctypes.POINTER(_Parameter)
        library.jk_launch.restype = ctypes.c_char_p
        declarations = [Declaration(*kernel) for kernel in product.facts["declarations"]]
        labels = {kernel.name: kernel.parameters for kernel in declarations}
        functions = {}
        for index, name in enumerate(product.facts["names"]):
            count = ctypes.c_int()
            types = library.jk_parameters(index, ctypes.byref(count))[: count.value]
            named = labels.get(name.partition("<")[0], ())
            parameters = [
                Parameter(label, kind.scalar.decode(), kind.size, kind.alignment, kind.pointer, kind.writable)
                for label, kind in zip(
                    named if len(named) == len(types) else [""] * len(types), types, strict=True
                )
            ]
            functions[name] = Function(Signature(name, parameters), partial(_launch, library, index, name))
        return Library(product.library, declarations, functions)


def _launch(
    library: ctypes.CDLL,
    index: int,
    name: str,
    shape: Shape,
    device: torch.device,
    _: Sequence[Any],
    packed: bytes,
) -> None:
    card, (grid, block, shared_bytes) = device.index, shape
    stream = torch._C._cuda_getCurrentRawStream(card)  # torch.cuda.current_stream would cost 5 µs more
    header = _HEADER.pack(stream, card, index, *grid, *block, shared_bytes)
    if error := library.jk_launch(header + packed):
        raise LaunchError(
            f"{name}: the launch failed: {error.decode()} (grid {shape.grid}, block {shape.block}, "
            f"{shape.shared_bytes} bytes of dynamic shared memory, on {device})."
        )


def _files_read(preprocessed: str) -> set[Path]:
    """The headers that the preprocessor found by itself, from its line markers."""
    names = {os.fsencode(name).decode("unicode_escape") for name in _LINE_MARKER.findall(preprocessed)}
    paths = (Path(os.fsdecode(name.encode("latin-1"))) for name in names)
    return {path for path in paths if path.is_absolute() and os.path.isfile(path)}  # noqa: PTH113
