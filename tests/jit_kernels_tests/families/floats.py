"""What the tests of the floating-point families share."""

import pytest
import torch

from jit_kernels import backends

BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, dtype=BF16, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def exact(tensor):
    return tensor.detach().cpu().double()


def error(got, expected):
    return float((exact(got) - expected).norm())


def assert_close(got, expected, roundings=1):
    """Each rounding may cost half a unit in the last place; and fp32 arithmetic a little, of the largest value."""
    assert got.shape == expected.shape
    eps, largest = torch.finfo(got.dtype).eps, float(expected.abs().max()) if expected.numel() else 0
    slack = largest * (1e-6 + (roundings - 1) * eps / 2) + torch.finfo(got.dtype).smallest_normal * eps
    torch.testing.assert_close(exact(got), expected, rtol=eps / 2, atol=slack)


def gradients(function, inputs, incoming):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves, incoming)


def off_by_one(tensor):
    """The same values, one element into a buffer."""
    buffer = tensor.new_zeros(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def kernels_only():
    if backends.chosen() == "reference":
        pytest.skip("it has no kernels")
