"""`gated_add`, `add_adaln` and `gated_activation`, against plain PyTorch in float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import jit_kernels as jk

from .helpers import BF16, DTYPES, FP32, as_float64, assert_close, gradients, misaligned, randn

ACTIVATIONS = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def summed(x, branch, gate, branch_eps=None):
    return x + gate * (branch if branch_eps is None else functional.rms_norm(branch, x.shape[-1:], eps=branch_eps))


def summed_and_normed(x, branch, gate, scale, shift, rms=False, branch_eps=None):
    total = summed(x, branch, gate, branch_eps)
    norm = functional.rms_norm if rms else functional.layer_norm
    return total, norm(total, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def activated(x, up, prefix, activation):
    y = ACTIVATIONS[activation](x) * (1 if up is None else up)
    return y if prefix is None else torch.cat([prefix, y], -1)


def assert_matches(ours, definition, inputs, device, roundings=1, grad_roundings=1):
    """Forward and backward. Each input keeps its strides and alignment on a CPU."""
    as_tuple = lambda results: results if isinstance(results, tuple) else (results,)  # noqa: E731
    wide, inputs = list(map(as_float64, inputs)), [tensor.to(device) for tensor in inputs]
    results = as_tuple(ours(*inputs))
    for index, (result, expected) in enumerate(zip(results, as_tuple(definition(*wide)), strict=True)):
        assert result.dtype == inputs[0].dtype
        assert result.is_contiguous()
        assert_close(result, expected, roundings if index else 1)
    douts = [torch.randn_like(result) for result in results]
    expected = gradients(definition, wide, list(map(as_float64, douts)))
    for got, wanted, tensor in zip(gradients(ours, inputs, douts), expected, inputs, strict=True):
        assert got.dtype == tensor.dtype
        assert_close(got.to(inputs[0].dtype), wanted, grad_roundings)


MODULATIONS = {"by sample": (2, 1, 264), "by token": (2, 3, 264), "shared": (264,), "a number": ()}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rms", "branch_eps"), [(False, None), (True, 0.1)])
def test_add_adaln(backend, dtype, rms, branch_eps):
    inputs = [*randn(2, 2, 3, 776, dtype=dtype), *randn(2, 1, 3 * 776, dtype=dtype).chunk(3, -1)]
    options = {"rms": rms, "branch_eps": branch_eps}
    # The norm is of the rounded sum, and the gradients are of the rounded dx.
    assert_matches(partial(jk.add_adaln, **options), partial(summed_and_normed, **options), inputs, backend, 2, 3)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", MODULATIONS.values(), ids=MODULATIONS)
@pytest.mark.parametrize("branch_eps", [None, 0.1])
def test_gated_add_with_any_gate(backend, shape, branch_eps):
    inputs, options = [*randn(2, 2, 3, 264), torch.randn(shape)], {"branch_eps": branch_eps}
    assert_matches(partial(jk.gated_add, **options), partial(summed, **options), inputs, backend)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [8, 77, 8200])  # the last is past the backward kernel's limit
def test_add_adaln_with_any_width_strides_and_mix_of_modulation(backend, width):
    x, branch = misaligned(randn(2, 2, width)), randn(2, width, 2).mT
    inputs = [x, branch, randn(width, dtype=FP32), randn(2, 2, width), randn(2, 1, 1)]
    assert_matches(jk.add_adaln, summed_and_normed, inputs, backend, 2, 3)


def test_a_block_sums_the_gradients_of_several_rows(backend, monkeypatch):
    monkeypatch.setattr("jit_kernels.families.adaln.gated_launch.BACKWARD_THREADS", 128)
    inputs = [*randn(2, 2, 7, 40, dtype=FP32), *randn(3, 2, 1, 40, dtype=FP32)]
    assert_matches(jk.add_adaln, summed_and_normed, inputs, backend, 2, 3)


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_may_go_unused_and_the_modulation_be_frozen(backend, used):
    *modulation, x, branch = randn(5, 1, 2, 16, dtype=FP32, device=backend)
    ours, expected = (
        gradients(lambda x, branch, f=f: f(x, branch, *modulation)[used], [x, branch], x)
        for f in (jk.add_adaln, summed_and_normed)
    )
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    ("ours", "definition", "count"), [(jk.gated_add, summed, 1), (jk.add_adaln, summed_and_normed, 3)]
)
def test_frozen_modulation_keeps_no_branch_for_backward(backend, ours, definition, count):
    x, branch, *modulation = (randn(1, 2, 16, dtype=FP32, device=backend) for _ in range(2 + count))
    inputs, saved = [x.requires_grad_(), branch.requires_grad_()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        results = ours(*inputs, *modulation)
    assert saved
    assert branch.data_ptr() not in saved
    got, expected = (
        torch.autograd.grad(each[-1].sin().sum(), inputs) for each in (results, definition(*inputs, *modulation))
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "width"), [*((dtype, 3080) for dtype in DTYPES), (BF16, 3075)])
def test_gated_activation_of_slices_after_a_prefix(backend, activation, dtype, width):
    def ours(x, up, prefix):
        return jk.gated_activation(x, up, activation, prefix=prefix)

    inputs = [*(3 * randn(1, 2, 2 * width, dtype=dtype)).chunk(2, -1), randn(1, 2, 16, dtype=dtype)]
    assert_matches(ours, partial(activated, activation=activation), inputs, backend)


@pytest.mark.parametrize("shape", [(24,), (3, 5), (2, 0, 8)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_alone(backend, activation, shape):
    ours, x = partial(jk.gated_activation, activation=activation), randn(*shape)
    assert_matches(ours, ACTIVATIONS[activation], [x], backend)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_at_the_ends_of_the_range(backend, activation):
    x = torch.tensor([-1e30, -1e4, -100, 0, 100, 1e30, torch.inf, torch.nan], device=backend)
    expected = ACTIVATIONS[activation](x.cpu().double()).float()
    torch.testing.assert_close(jk.gated_activation(x, None, activation).cpu(), expected, equal_nan=True)


CALLS = {
    "gated_add": lambda x, y, z: jk.gated_add(x, y, z[:, :1], branch_eps=0.1),
    "add_adaln": lambda x, y, z: jk.add_adaln(x, y, z[:, :1], z[:, 1:], z[0, 0]),
    "gated_activation": lambda x, y, z: jk.gated_activation(x, y, "gelu_tanh", prefix=z),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_first_and_second_derivatives(call):
    inputs = [tensor.requires_grad_() for tensor in torch.randn(3, 2, 2, 8)]

    def second(inputs):
        results = call(*inputs)
        first = torch.autograd.grad(results[-1].sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    torch.testing.assert_close(second(inputs), second(wide), rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["reference", "emulate 32 forward plain"])
def test_opcheck(host_compiler, backend_name):
    jk.gated_add, jk.gated_activation  # noqa: B018 (it defines the ops)
    x, y, *modulation = (torch.randn(2, tokens, 8, requires_grad=True) for tokens in (3, 3, 1, 1, 1))
    ops, options = torch.ops.jit_kernels, (1e-6, True, None, backend_name)
    torch.library.opcheck(ops.gated_add.default, (x, y, modulation[0], *options))
    torch.library.opcheck(ops.add_adaln.default, (x, y, *modulation, *options))
    torch.library.opcheck(ops.gated_activation.default, (x, y, x, "silu", backend_name))


X = torch.ones(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.gated_add(X, X[:1], X), ValueError, r"branch is \(1, 3, 8\), but they need one shape"),
        (lambda: jk.gated_add(X, X.half(), X), TypeError, "branch is torch.float16, but x is torch.float32"),
        (lambda: jk.gated_add(X, X, X[:, 0]), ValueError, r"pass gate\[:, None\]"),
        (lambda: jk.gated_add(X, X, 1.0), TypeError, "gate must be a tensor"),
        (lambda: jk.add_adaln(X, X, X, X, X, branch_eps=-1), ValueError, "branch_eps is -1"),
        (lambda: jk.add_adaln(X, X, X, X, X.int()), TypeError, "add_adaln: shift is torch.int32"),
        (lambda: jk.gated_activation(X, X, "relu"), ValueError, "choose from sigmoid, silu, gelu_tanh"),
        (lambda: jk.gated_activation(X, "silu"), TypeError, "up must be a tensor, not str"),
        (lambda: jk.gated_activation(X, X[..., :4]), ValueError, r"up is \(2, 3, 4\)"),
        (lambda: jk.gated_activation(X, prefix=X[:1]), ValueError, "but for the last axis"),
        (lambda: jk.gated_activation(X, prefix=X.half()), TypeError, "prefix is torch.float16"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_gradient_of_a_gate_for_all_channels_is_rounded_once(backend):
    x, branch, dsum = torch.randn(3, 2, 5, 264).bfloat16().to(backend)
    gate = torch.ones(2, 1, 1, dtype=torch.bfloat16, device=backend, requires_grad=True)
    (found,) = torch.autograd.grad(jk.gated_add(x, branch, gate), gate, dsum)
    exact = (dsum.cpu().double() * branch.cpu().double()).sum((1, 2), keepdim=True)
    torch.testing.assert_close(found.cpu().double(), exact, rtol=2**-8, atol=1e-4)
