"""Metal with no Mac. The real toolchain and host run against `stand_in.cpp`, and the shaders in the emulator.

The rig reads each shader's attributes for itself, and the compiler supplies the sizes of its parameters, so
what the host sends is held against what the shader declares. It is not Apple's compiler.
"""

import ctypes
import hashlib
import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch

from jit_kernels import backends
from jit_kernels.toolchain import cache as builds
from jit_kernels.toolchain.extension import compile_library, surroundings
from jit_kernels.toolchain.interface import Shape
from jit_kernels.toolchain.metal.toolchain import Metal
from jit_kernels.toolchain.programs import host_compiler
from jit_kernels.toolchain.recipes import recipe_for

HERE = Path(__file__).parent
POSITIONS = {
    "threadgroup_position_in_grid": "blockIdx",
    "thread_position_in_threadgroup": "threadIdx",
    "threads_per_threadgroup": "blockDim",
    "threadgroups_per_grid": "gridDim",
    "thread_position_in_grid": "jk::emulator::Index3{blockIdx.x * blockDim.x + threadIdx.x}",
}
INSTANCE = re.compile(r'template \[\[host_name\("(\w+)"\)\]\] \[\[kernel\]\] decltype\((.+)\) \2;')
KERNEL = re.compile(r"(template\s*<[^;{}]*?>\s*)?(?:\[\[kernel\]\]|\bkernel) void (\w+)\((.*?)\)\s*{", re.DOTALL)


def as_cpp(program):
    program = re.sub(r"\bthreadgroup(?= [^*&;(){}]+\[[^;]*;)", "JK_RIG_SHARED", INSTANCE.sub("", program))
    return "#define __METAL_VERSION__ 310\n" + re.sub(r"\[\[.*?\]\]|\bkernel(?= void)", "", program)


def entry_points(program):
    """For each name that Metal would know: the C++ function, and its parameters' attributes."""
    kernels = {
        name: (template, re.findall(r"\[\[(.*?)\]\]", inside)) for template, name, inside in KERNEL.findall(program)
    }
    names = {name: name for name, (template, _) in kernels.items() if not template} | dict(INSTANCE.findall(program))
    return {name: (function, kernels[function.partition("<")[0]][1]) for name, function in names.items()}


class Library:
    def __init__(self, program):
        assert program.isascii()
        self.indices, lines = {}, [as_cpp(program)]
        for name, (function, attributes) in entry_points(program).items():
            buffers = {a: int(found[1]) for a in attributes if (found := re.fullmatch(r"buffer\((\d+)\)", a))}
            self.indices[name] = indices = sorted(buffers.values())
            parameters = ", ".join(f"void* data{i}, int64_t size{i}" for i in indices)
            sources = {a: f"rig::Buffer{{data{i}, size{i}}}" for a, i in buffers.items()} | POSITIONS
            call = ", ".join([f"&{function}", *(sources[attribute] for attribute in attributes)])
            lines.append(f"__global__ void run_{name}({parameters}) {{ rig::call({call}); }}")
        text = "\n".join(lines)
        path = builds.root() / "metal_rig" / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.cu"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_text(text)
        emulator = backends.toolchain("emulate 32 forward plain")
        self.functions = emulator.build(recipe_for(path, include_dirs=[HERE])).functions

    def run(self, name, bindings, threads, group):
        sent = sorted(bindings, key=lambda binding: binding.index)
        assert [binding.index for binding in sent] == self.indices[name], "host and shader disagree on indices"
        assert all(total % size == 0 for total, size in zip(threads, group, strict=True))
        grid = tuple(total // size for total, size in zip(threads, group, strict=True))
        values = [value for b in sent for value in (b.data or 0, -1 if b.is_tensor else b.size)]
        packed = bytes((ctypes.c_int64 * len(values))(*values))
        self.functions[f"run_{name}"].launch(Shape(grid, tuple(group), 0), torch.device("cpu"), [], packed)


class Binding(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint64),
        ("is_tensor", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
    )


libraries = {}
last_error = ctypes.create_string_buffer(1 << 16)


def callback(*types):
    def wrap(function):
        def reporting(*arguments):
            try:
                function(*arguments)
            except Exception as error:
                last_error.value = (getattr(error, "log", "") or f"{type(error).__name__}: {error}").encode()[:65000]
                return ctypes.addressof(last_error)
            return None

        return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, *types)(reporting)

    return wrap


@callback()
def on_compile(library, program):
    libraries[library] = Library(program.decode())


@callback(ctypes.POINTER(Binding), ctypes.c_int, *[ctypes.POINTER(ctypes.c_uint64)] * 2)
def on_run(library, name, bindings, count, threads, group):
    libraries[library].run(name.decode(), bindings[:count], threads[:3], group[:3])


@cache
def load_stand_in():
    def build(folder):
        (entry := folder / "stand_in.cpp").write_text(text)
        return builds.Product(compile_library(entry, cxx=host_compiler().path))

    text = (HERE / "stand_in.cpp").read_text()
    path = builds.fetch("metal_stand_in", (text, host_compiler(), surroundings()), build).library
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL).stand_in_connect(on_compile, on_run)


@contextmanager
def metal_on_the_cpu():
    if torch.backends.mps.is_built():
        pytest.skip("this torch has the real thing")
    load_stand_in()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Metal, "device_type", "cpu")
        patch.setattr(Metal, "find", classmethod(lambda cls: cls(host_compiler(), "rig")))
        yield
    backends.toolchain.cache_clear()
