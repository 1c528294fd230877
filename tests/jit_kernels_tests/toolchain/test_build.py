"""The ways in which `cpp_extension.load` alone fails its users. nvcc really runs; no GPU is needed.

A kernel's signature is read from the loaded binary, so it tells which version of the code that is.
"""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import jit_kernels as jk
from jit_kernels.toolchain import cache, cuda
from jit_kernels.toolchain.interface import Recipe
from jit_kernels.toolchain.sources import snapshot

pytestmark = pytest.mark.usefixtures("cuda_compiler", "cold_cache")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX paths and signals")

FILL = "__global__ void fill(float* out) { out[threadIdx.x] = 1; }\n"
LOAD = "import sys, jit_kernels as jk; print(jk.load(sys.argv[1], arch='sm_90'))"


def load(path, **options):
    return repr(jk.load(path, **{"arch": "sm_90", **options}))


def start(path, program=LOAD, **options):
    return subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE, text=True, **options)


def builds():
    return len(list(cache.root().glob("*/*/manifest.json")))


@pytest.mark.parametrize(("include", "flag"), [('"inner/types.h"', "-I"), ("<types.h>", "-isystem")])
def test_an_edited_header_is_built_again_in_the_same_process(write, include, flag):
    path = write("k.cu", f"#include {include}\n__global__ void fill(Real* out) {{}}")
    for real, dtype in [("float", "float32"), ("double", "float64")]:
        header = write("inner/types.h", f"using Real = {real};")
        assert f"fill({dtype}* out)" in load(path, flags=[flag, header.parent])


def test_a_new_header_that_shadows_the_old_one_is_noticed(write, tmp_path):
    path = write("k.cu", '#include "b/once.h"\n#include <types.h>\n__global__ void fill(Real* out) {}')
    write("b/once.h", "#pragma once\nstruct Once {};")
    for folder, real, dtype in [("b", "float", "float32"), ("a", "double", "float64")]:
        write(f"{folder}/types.h", f"#include <once.h>\nusing Real = {real};")
        assert f"fill({dtype}* out)" in load(path, include_dirs=[tmp_path / "a", tmp_path / "b"])


def test_macros_with_common_names_leave_the_glue_alone(write):
    path = write("k.cu", '#include "pack.h"\n#define size 1\n#define grid 2\n__global__ void fill(T* out) {}')
    assert "fill(float64* out)" in load(path, defines={"T": "double", "N": 4, "kernels": 1})


def test_a_broken_source_raises_its_file_line_and_message_every_time(write, capfd):
    path = write("k.cu", FILL)
    load(path)
    write("k.cu", FILL + "\n__global__ void broken(float* out) { out[0] = missing; }")
    for _ in range(2):
        with pytest.raises(jk.CompileError, match=r'k.cu:3: identifier "missing" is undefined\n .*= missing') as caught:
            load(path)
        assert (caught.value.file, caught.value.line) == (path, 3)
        assert "nvcc" in caught.value.log
    assert capfd.readouterr() == ("", "")
    write("k.cu", FILL)
    assert "fill(float32* out)" in load(path)
    assert builds() == 1


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("\nint x = ;", "a.h:2: expected an expression"),
        ('\n#include "gone.h"', "a.h:2: gone.h: No such file"),
    ],
)
def test_an_error_in_a_header_names_the_header(write, header, message):
    write("a.h", header)
    with pytest.raises(jk.CompileError, match=message):
        load(write("k.cu", '#include "a.h"\n' + FILL))


def test_an_unknown_flag_is_named(write):
    with pytest.raises(jk.CompileError, match="--no-such-flag"):
        load(write("k.cu", FILL), flags=["--no-such-flag"])


@posix
def test_a_killed_build_does_not_block_the_next(write):
    path = write("k.cu", FILL)
    with start(path, start_new_session=True) as victim:
        while not list(cache.root().glob("*/*/build.ninja")):
            assert victim.poll() is None
            time.sleep(0.01)
        os.killpg(victim.pid, signal.SIGKILL)
    assert builds() == 0
    assert "fill(float32* out)" in start(path).communicate(timeout=120)[0]
    assert len(list(cache.root().glob("*/build_*"))) == 1


def test_eight_processes_on_a_cold_cache_share_one_build(write):
    path = write("k.cu", FILL)
    for process in [start(path) for _ in range(8)]:
        assert "fill(float32* out)" in process.communicate(timeout=300)[0]
    assert builds() == 1


def test_a_cached_load_imports_no_build_tools(write):
    path = write("k.cu", FILL)
    load(path)
    output = start(path, f"{LOAD}; print('torch.utils.cpp_extension' in sys.modules)").communicate()[0]
    assert output.split()[-1] == "False"


def test_whatever_changes_the_binary_changes_the_key(write, cuda_compiler, monkeypatch):
    keys = []

    def fetch(name, key, build):
        keys.append(ascii(key))
        raise InterruptedError

    def ask(toolchain=cuda_compiler, **changes):
        with pytest.raises(InterruptedError):
            toolchain.build(Recipe(snapshot(path), **changes))

    path = write("k.cu", FILL)
    monkeypatch.setattr(cache, "fetch", fetch)
    ask()
    ask()
    assert keys.pop() == keys[0]
    ask(flags=("--use_fast_math",))
    ask(defines=(("N", "4"),))
    ask(replace(cuda_compiler, architectures=("sm_80",)))
    ask(replace(cuda_compiler, nvcc=cuda_compiler.nvcc._replace(version="release 13.9")))
    ask(replace(cuda_compiler, host=cuda_compiler.host._replace(version="g++ 99")))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    ask()
    monkeypatch.setattr(torch, "__version__", "9.9")
    ask()
    write("k.cu", FILL.replace("1", "2"))
    ask()
    assert len(set(keys)) == len(keys) == 9


def test_a_truncated_library_is_built_again(write):
    path = write("k.cu", FILL)
    start(path).communicate()
    (library,) = cache.root().glob("*/*/kernels_*.*")
    library.write_bytes(library.read_bytes()[:100])
    assert "fill(float32* out)" in load(path)


@posix
def test_awkward_paths_build_and_nothing_is_written_beside_the_source(write, tmp_path, monkeypatch):
    monkeypatch.setenv("JIT_KERNELS_CACHE", str(cache.root() / "my $cache: é"))
    folder = "research $1: 'é'"
    written = {write(f"{folder}/a b.h", ""), write(f"{folder}/k$.cu", '#include "a b.h"\n' + FILL)}
    assert "fill(float32* out)" in load(tmp_path / folder / "k$.cu")
    assert set((tmp_path / folder).iterdir()) == written


def test_a_flag_that_holds_the_word_arch_keeps_the_architecture(write):
    guard = '#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800\n#error "wrong architecture"\n#endif\n'
    path = write("research $x/k.cu", "#include <b.h>\n" + guard + FILL)
    write("research $x/b.h", "")
    assert "for sm_80" in load(path, arch="sm_80", flags=[f"-I{path.parent}"])


def test_no_gpu_and_no_architecture_says_what_to_pass(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(jk.BackendError, match='arch="sm_90"'):
        cuda.Cuda.find()


@posix
def test_an_environment_that_is_not_activated_finds_ninja_and_stays_as_it_was(write, tmp_path, monkeypatch):
    tools = tmp_path / "bin"
    tools.mkdir()
    for program in Path("/usr/bin").iterdir():
        if "ninja" not in program.name:
            (tools / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", str(tools))
    before = dict(os.environ)
    assert "fill(float32* out)" in load(write("k.cu", FILL))
    assert dict(os.environ) == before


@posix
def test_nvcc_behind_a_link_in_another_prefix_finds_its_own_home(write, cuda_compiler, tmp_path, monkeypatch):
    link = tmp_path / "prefix" / "bin" / "nvcc"
    link.parent.mkdir(parents=True)
    link.symlink_to(cuda_compiler.nvcc.path)
    monkeypatch.setattr(cuda, "_candidates", lambda _: [link])
    assert cuda.find_nvcc().path == cuda_compiler.nvcc.path
    assert "fill(float32* out)" in load(write("k.cu", FILL))


@posix
def test_an_nvcc_of_another_major_release_is_passed_over_and_named(write, cuda_compiler, monkeypatch):
    old = write("bin/nvcc", "#!/bin/sh\necho 'release 9.2'")
    old.chmod(0o755)
    monkeypatch.setattr(cuda, "_candidates", lambda _: [old, cuda_compiler.nvcc.path])
    assert cuda.find_nvcc() == cuda_compiler.nvcc
    monkeypatch.setattr(cuda, "_candidates", lambda _: [old])
    with pytest.raises(jk.BackendError, match=r"nvcc is release 9\.2"):
        cuda.find_nvcc()


def test_a_cache_that_cannot_be_written_names_the_way_out(write, monkeypatch):
    monkeypatch.setenv("JIT_KERNELS_CACHE", str(write("a file", "")))
    with pytest.raises(jk.BackendError, match="Set JIT_KERNELS_CACHE"):
        load(write("k.cu", FILL))
