import pytest
import torch

import jit_kernels as jk
from jit_kernels import backends


@pytest.fixture(scope="session")
def cuda_compiler(lacking):
    try:
        return backends.toolchain_for("sm_90")
    except jk.BackendError as error:
        lacking(f"a CUDA toolchain: {error}")


@pytest.fixture(scope="class", params=["reference", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test on each back end that is present, and gives the device for its tensors."""
    name = backends.gpu_at_hand() if request.param == "gpu" else request.param
    with jk.use(name):
        yield torch.device("cpu" if name == "reference" else backends.toolchain(name).device_type)
