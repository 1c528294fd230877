import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture
def math_kernel_only():
    with sdpa_kernel(SDPBackend.MATH):
        yield
