"""Files as people write them, with host code beside the kernels; and their variables."""

import ctypes
import os
import subprocess

import pytest
import torch

import jit_kernels as jk
import workbench as wb
from jit_kernels import backends
from jit_kernels.toolchain import torch_headers
from jit_kernels.toolchain.recipes import recipe_for

from .nvcc_builds import load, load_in_subprocess, posix_only

PROGRAM = """#ifdef USE_ROCM
#include <hip/hip_runtime.h>
#endif
#include <cstdio>
#include <cstdlib>
#include <vector>
void from_another_library(float*);
__constant__ float taps[2];
template <int N> __global__ void unused(float* x) { *x = N; }
__global__ void twice(float* x) { x[threadIdx.x] *= 2 + taps[0]; }
std::vector<float> table(puts("host code ran") + (abort(), 1));
int main() {
  twice<<<1, 32>>>(table.data());
  unused<3><<<1, 1>>>(table.data());
  from_another_library(table.data());
}
"""
SPY = """#include <stdio.h>
void __cudaRegisterFunction(void* module, void* host, const char* name) { printf("registered %s\\n", name); }
void __cudaRegisterVar(void* module, void* host, const char* name) { printf("registered %s\\n", name); }
"""
WGMMA = """#include <cuda_fp16.h>
// c = a @ b.T, for 64x16 and 8x16.
__global__ void product(const unsigned* a, const __half* b, float* c) {
  __shared__ __align__(128) __half cores[2][8][8];
  const int tid = threadIdx.x, row = tid / 32 * 16 + tid % 32 / 4, pair = tid % 4;
  cores[tid % 16 / 8][tid / 16][tid % 8] = b[tid];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  const unsigned long long strides = 8ull << 32 | 8 << 16, descriptor = strides | __cvta_generic_to_shared(cores) >> 4;
  const unsigned* left = a + 8 * row + pair;
  float* out = c + 8 * row + 2 * pair;
  asm volatile("wgmma.fence.sync.aligned;"
               "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
               : "+f"(out[0]), "+f"(out[1]), "+f"(out[64]), "+f"(out[65])
               : "r"(left[0]), "r"(left[64]), "r"(left[4]), "r"(left[68]), "l"(descriptor) : "memory");
}
"""
VARIABLES = """
struct Range { int low, high; };
__constant__ float taps[2][2] = {{1, 2}, {3, 4}}, bias;
namespace state { static __device__ unsigned launches; __device__ Range range; }
__device__ const int fixed = 5;
template <int N> __global__ void filter(float* y) {
  y[threadIdx.x] = N * taps[threadIdx.x / 2][threadIdx.x % 2] + bias + state::range.high + fixed;
  if (threadIdx.x == 0) ++state::launches;
}
__global__ void racing(float*) { state::launches = threadIdx.x; }
"""


def test_a_program_runs_in_the_emulator_without_its_host_code(cuda_compiler, capfd):
    with jk.use("emulate"):
        module = jk.load_source(PROGRAM)
        module.twice[1, 2](x := torch.ones(2))
        assert "for the PTX emulator" in repr(module)
    assert x.tolist() == [2, 2]
    assert capfd.readouterr().out == ""


@posix_only
@pytest.mark.slow
def test_a_gpu_library_registers_its_kernels_and_runs_nothing_else(cuda_compiler, write):
    spy = write("spy.c", SPY).with_suffix(".so")
    subprocess.run(["cc", "-shared", "-fPIC", spy.with_suffix(".c"), "-o", spy], check=True)
    process = load_in_subprocess(write("program.cu", PROGRAM), env=os.environ | {"LD_PRELOAD": str(spy)})
    output = process.communicate()[0]
    assert process.returncode == 0
    assert all(words in output for words in ("twice(float32* x)", "registered _Z5twicePf", "registered taps"))
    assert "host code ran" not in output


@pytest.mark.slow
def test_resources_takes_a_program_for_either_vendor(cuda_compiler, hip_compiler, write):
    rows = wb.resources(write("program.cu", PROGRAM), ["sm_90", "gfx942"]).rows
    assert [row.kernel for row in rows] == ["twice", "unused<3>"] * 2


def test_wgmma_builds_for_an_h100(cuda_compiler, write):
    rows = wb.resources(write("k.cu", WGMMA), "sm_90").rows
    assert [(row.target, row.kernel) for row in rows] == [("sm_90", "product")]


@pytest.mark.gpu
def test_a_program_runs_on_a_gpu_without_its_host_code(capfd):
    jk.load_source(PROGRAM).twice[1, 2](x := torch.ones(2, device="cuda"))
    assert x.tolist() == [2, 2]
    assert capfd.readouterr().out == ""


@pytest.mark.gpu
def test_wgmma_multiplies_on_an_h100():
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    a, b = (torch.randint(-3, 4, (rows, 16), device="cuda").half() for rows in (64, 8))
    jk.load_source(WGMMA).product[1, 128](a.view(torch.uint32), b, c := torch.zeros(64, 8, device="cuda"))
    assert torch.equal(c, a.float() @ b.float().T)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*needs c10/util/Half.h")
def test_torchs_headers_are_found(cuda_compiler, write):
    path = write("k.cu", "#include <c10/util/Half.h>\n__global__ void halve(c10::Half* x) { *x = *x / 2; }")
    with jk.use("emulate", emulator="ptx"):
        jk.load(path).halve[1, 1](x := torch.ones(1).half())
    assert x.item() == 0.5
    assert "halve(" in load(path)


def test_only_a_file_with_torchs_headers_is_said_to_be_slow(write):
    assert torch_headers.needs_of(recipe_for(write("k.cu", "// #include <torch/extension.h>"))) == ([], [])
    write("bindings.h", "#include <torch/extension.h>")
    with pytest.warns(UserWarning, match="k.cu needs torch/extension.h, so it builds many times slower"):
        assert not torch_headers.needs_of(recipe_for(write("k.cu", '#include "bindings.h"'))).includes


def test_a_source_for_load_inline_gets_the_header_that_it_expects(write):
    with pytest.warns(UserWarning, match="needs torch/types.h"):
        needs = torch_headers.needs_of(recipe_for(write("k.cu", "torch::Tensor forward(torch::Tensor);")))
    assert needs.includes == ["#include <torch/types.h>"]


@pytest.mark.parametrize(
    ("text", "error", "message"), [(b"", TypeError, "cannot be bytes"), ("k.cu", ValueError, "to jk.load")]
)
def test_load_source_takes_only_source(text, error, message):
    with pytest.raises(error, match=message):
        jk.load_source(text)


class Range(ctypes.Structure):
    _fields_ = (("low", ctypes.c_int), ("high", ctypes.c_int))


@pytest.mark.parametrize(
    "options",
    [
        {"emulator": "ptx", "check": True},
        pytest.param({"emulator": "source", "check": True}, marks=pytest.mark.slow),
        pytest.param({"emulator": "ptx"}, marks=pytest.mark.slow),
        pytest.param(None, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.slow
def test_variables_keep_one_value_over_launches_and_instances(options, cuda_compiler, write):
    with jk.use("emulate", **options) if options else jk.use(backends.local_gpu_backend()):
        module, y = (
            jk.load(write("k.cu", VARIABLES), instances=["filter<1>"]),
            torch.zeros(4, device="cpu" if options else "cuda"),
        )
        assert module.taps.get().tolist() == [1, 2, 3, 4]
        module.taps.set(torch.tensor([[1.0, 3], [2, 5]]).T)
        module.bias.set(0.5)
        module.range.set(Range(0, 10))
        for n in (1, 2, 1):  # the second is built into another library
            module[f"filter<{n}>"][1, 4](y)
            assert y.tolist() == [n * tap + 15.5 for tap in (1, 2, 3, 5)]
        assert module.launches.get().tolist() == [3]


def test_a_variable_is_checked_like_an_argument(cuda_compiler):
    with jk.use("emulate", check=True):
        module = jk.load_source(VARIABLES, instances=["filter<1>"])
        with pytest.raises(jk.LaunchError, match=r"cu:7: .* reads 4 bytes out of bounds, at byte 16 of `taps`"):
            module["filter<1>"][1, 5](torch.zeros(5))
        with pytest.raises(jk.LaunchError, match=r"cu:10: .* thread order: byte 0 of `state::launches`"):
            module.racing[1, 2](None)
        for change, error, message in [
            (lambda: module.taps.set([1, 2]), ValueError, "holds 4 values of float32, but 2 were given"),
            (lambda: module.taps.set(torch.ones(4).double()), TypeError, "takes float32, not torch.float64"),
            (lambda: module.taps.set("1234"), TypeError, "cannot take str"),
            (lambda: module.launches.set(-1), ValueError, "cannot hold these values"),
            (lambda: module.range.set(8), TypeError, "cannot take int"),
            (lambda: setattr(module, "taps", [1, 2, 3, 4]), AttributeError, r"module.taps.set\(values\)"),
            (lambda: module.fixed, AttributeError, "no kernel `fixed`"),
        ]:
            with pytest.raises(error, match=message):
                change()


def test_namespaces_may_be_left_out_unless_two_can_be_meant(host_compiler):
    source = """namespace a { __device__ int count = 1; template <int N> __global__ void fill(float* x) { *x = N; } }
    namespace b { __device__ int count = 2; }"""
    with jk.use("emulate"):
        module = jk.load_source(source, instances=["fill<3>"])
        module["fill<3>"][1, 1](x := torch.zeros(1))
        assert x.item() == 3
        assert "fill<3>(float32* x)" in repr(module)
        assert getattr(module, "b::count").get().item() == 2
        for name, message in [("count", "2 variables called `count`"), ("cuont", "variables are: a::count, b::count")]:
            with pytest.raises(AttributeError, match=message):
                getattr(module, name)


@pytest.mark.slow
def test_cubs_operators_from_before_cuda_13_are_there(cuda_compiler):
    source = """#include <cub/warp/warp_reduce.cuh>
    __global__ void reduce(const float* x, float* y) {
      __shared__ cub::WarpReduce<float>::TempStorage storage;
      const auto over_warp = [&](auto op) { return cub::WarpReduce<float>(storage).Reduce(x[threadIdx.x], op); };
      const float3 all{over_warp(cub::Sum{}), over_warp(cub::Max()), over_warp(cub::Min())};
      if (threadIdx.x == 0) y[0] = all.x, y[1] = all.y, y[2] = all.z;
    }"""
    with jk.use("emulate", emulator="ptx"):
        jk.load_source(source).reduce[1, 32](torch.arange(1.0, 33).roll(5), y := torch.zeros(3))
    assert y.tolist() == [32 * 33 / 2, 32, 1]


def test_a_missing_header_and_a_python_file_are_told_the_way_out(host_compiler, write):
    with jk.use("emulate"), pytest.raises(jk.CompileError, match=r"(?s)absent\.h.*folder in include_dirs"):
        jk.load_source('#include "absent.h"')
    with pytest.raises(ValueError, match=r"model\.py is Python.*jk\.load_source"):
        jk.load(write("model.py", "source = '__global__ void k() {}'"))
