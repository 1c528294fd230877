"""`include/tile.h`, in a user's kernel. Small integers make every product exact, in any order and any dtype."""

from pathlib import Path

import pytest
import torch

import jit_kernels as jk
import workbench as wb
from jit_kernels import backends
from jit_kernels.families.rows import CPP_TYPES

from .helpers import DTYPES, FP32, skip_on_reference

HERE = Path(__file__).parent
INSTANCES = {dtype: f"products<{name}>" for dtype, name in CPP_TYPES.items()}
ENTRY_POINTS = {
    ".cu": """
template <typename Scalar>
__global__ void products(const float* a, const float* b, const float* c, float* out, int allow_tf32) {
  __shared__ jk::SharedTile<Scalar, 48, 32> b_tile;
  __shared__ jk::SharedTile<Scalar, 48, 16> c_tile;
  three_products(a, b, c, out, allow_tf32, &b_tile, &c_tile, threadIdx.x);
}
""",
    ".metal": """
template <typename Scalar>
[[kernel]] void products(const device float* a, const device float* b, const device float* c, device float* out,
                         constant int& allow_tf32, uint lane [[thread_position_in_threadgroup]]) {
  threadgroup jk::SharedTile<Scalar, 48, 32> b_tile[1];
  threadgroup jk::SharedTile<Scalar, 48, 16> c_tile[1];
  three_products(a, b, c, out, allow_tf32, b_tile, c_tile, lane);
}
""",
}
for index, name in enumerate(("* a", "* b", "* c", "* out", "& allow_tf32")):
    ENTRY_POINTS[".metal"] = ENTRY_POINTS[".metal"].replace(f"{name},", f"{name} [[buffer({index})]],")


def source(write, suffix):
    return write(f"products{suffix}", f'#include "{(HERE / "tile_products.h").as_posix()}"\n{ENTRY_POINTS[suffix]}')


def run(module, dtype, allow_tf32, a, b, c, device="cpu"):
    out = torch.zeros(16, 16, device=device)
    module[INSTANCES[dtype]][1, 32](a.to(device), b.to(device), c.to(device), out, allow_tf32)
    return out.cpu()


def integers():
    return [torch.randint(-2, 3, shape).float() for shape in ((16, 32), (48, 32), (48, 16))]


def expected(a, b, c):
    return (a @ b.T + b[:, 16:].T) @ c


def assert_exact_and_rounds_only_if_allowed(module, device="cpu"):
    a, b, c = integers()
    for dtype, allow_tf32 in [*((dtype, False) for dtype in DTYPES), (FP32, True)]:
        assert torch.equal(run(module, dtype, allow_tf32, a, b, c, device), expected(a, b, c)), (dtype, allow_tf32)
    fine = 1 + 2**-12  # TF32 rounds it to 1
    assert torch.equal(run(module, FP32, False, a * fine, b, c, device), expected(a * fine, b, c))


def test_products_are_those_of_torch(backend, write):
    skip_on_reference()
    suffix = backends.toolchain(backends.current_choice()).suffix
    assert_exact_and_rounds_only_if_allowed(jk.load(source(write, suffix), instances=INSTANCES.values()), backend)


@pytest.mark.slow
def test_the_tensor_core_path_is_right_in_the_ptx_emulator(cuda_compiler, write):
    with jk.use("emulate", emulator="ptx", check=True):
        module = jk.load(source(write, ".cu"), instances=INSTANCES.values())
        assert_exact_and_rounds_only_if_allowed(module)
        a, b, c = integers()
        assert torch.equal(run(module, FP32, True, a * (1 + 2**-12), b, c), expected(a, b, c))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "targets"), [("cuda_compiler", ["sm_75", "sm_80"]), ("hip_compiler", ["gfx942"])])
def test_every_dtype_compiles_with_and_without_tensor_cores(request, write, compiler, targets):
    request.getfixturevalue(compiler)
    rows = wb.resources(source(write, ".cu"), targets, instances=INSTANCES.values()).rows
    assert [row.scratch_bytes for row in rows] == [0] * 3 * len(targets)
