import math
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.functional import normalize

import jit_kernels as jk
from jit_kernels import backends
from jit_kernels.families.selftest import selftest
from jit_kernels.families.window_attention import plan
from jit_kernels.families.window_attention.plan import DEFAULT_VARIANT, FAMILIES

from .helpers import BF16, FP16, FP32, as_float64, l2_error, misaligned, randn, skip_on_reference


def by_definition(qkv, bias, scale, padding, *, window, shift, cosine=False, pad_first=True, masked_score=-100):
    """Window by window, in the dtype of its operands, with each token's pixel worked out from its coordinates."""
    size, out = qkv.shape[1:-3], torch.zeros_like(qkv[..., 0, :, :])
    padded = [math.ceil(extent / width) * width for extent, width in zip(size, window, strict=True)]
    for origin in product(*map(range, [0] * len(size), padded, window)):
        positions = torch.tensor(list(product(*map(range, window)))) + torch.tensor(origin)
        pixels = (positions + torch.tensor(shift)) % torch.tensor(padded if pad_first else size)
        real = ((pixels if pad_first else positions) < torch.tensor(size)).all(1)
        wrapped = positions >= torch.tensor(padded) - torch.tensor(shift)
        index = (slice(None), *pixels[real].T)
        tokens = padding.to(qkv.dtype).repeat(len(qkv), len(positions), 1, 1, 1)
        tokens[:, real] = qkv[index]
        q, k, v = tokens.permute(2, 0, 3, 1, 4)
        q, k = (normalize(q, dim=-1), normalize(k, dim=-1)) if cosine else (q, k)
        scores = q @ k.mT * scale[:, None, None] + bias + masked_score * (wrapped[:, None] != wrapped).any(-1)
        out[index] = (scores.softmax(-1) @ v).transpose(1, 2)[:, real]
    return out.flatten(-2)


def fused(qkv, bias, scale, padding, *, window, shift, **options):
    return jk.window_attention(qkv, window, shift, bias=bias, scale=scale, padding=padding, **options)


def operands(size, window, heads=2, dim=32, dtype=BF16, batch=1, cosine=False):
    tokens = math.prod(window)
    scale = (torch.rand(heads) + 0.5) * (8 if cosine else dim**-0.5)
    shapes = [(batch, *size, 3, heads, dim), (heads, tokens, tokens), (3, heads, dim)]
    qkv, bias, padding = (randn(*shape, dtype=dtype) for shape in shapes)
    return [qkv, bias, scale.to(dtype), padding]


def results(function, inputs, dout, **options):
    """The output, and the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout.to(out), materialize_grads=True)]


def assert_as_accurate_as_eager(inputs, device, **options):
    dout = randn(*inputs[0].shape[:-3], math.prod(inputs[0].shape[-2:]), dtype=inputs[0].dtype)
    exact = results(by_definition, map(as_float64, inputs), dout, **options)
    eager = results(by_definition, inputs, dout, **options)
    ours = results(fused, [tensor.to(device) for tensor in inputs], dout, **options)
    for name, got, stock, expected in zip(["out", "qkv", "bias", "scale", "padding"], ours, eager, exact, strict=True):
        assert (got.shape, got.dtype) == (stock.shape, stock.dtype)
        allowed = 1.25 * l2_error(stock, expected)
        if name == "scale":  # one sum for each head, of terms that cancel: eager's error can be 0 by luck
            terms = float((exact[1] * as_float64(inputs[0]))[..., 0, :, :].norm() / inputs[2].min())
            allowed = max(allowed, 2 * torch.finfo(got.dtype).eps * terms)
        assert l2_error(got, expected) <= allowed, name


CASES = {
    "whole windows": ((7, 14), (7, 7), (0, 0), {}),
    "padded, then rolled": ((9, 5), (7, 7), (3, 3), {}),
    "rolled, then padded": ((9, 5), (7, 7), (3, 3), {"pad_first": False}),
    "a shift longer than the map": ((2, 7), (7, 3), (5, 0), {"pad_first": False}),
    "padding that the roll moves into the window before": ((9, 3), (4, 4), (2, 1), {}),
    "cosine, and a full tile": ((10, 8), (8, 8), (4, 0), {"cosine": True, "masked_score": -2}),
    "two tiles": ((9, 10), (9, 8), (0, 4), {"cosine": True}),
    "video": ((3, 4, 5), (2, 4, 3), (1, 2, 1), {}),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("case", CASES)
def test_the_result_and_its_gradients_are_as_accurate_as_eager(backend, case):
    size, window, shift, options = CASES[case]
    heads = 2 if case == "whole windows" else 1
    inputs = operands(size, window, heads, cosine=options.get("cosine", False))
    assert_as_accurate_as_eager(inputs, backend, window=window, shift=shift, **options)


@pytest.fixture(params=["emulate", pytest.param("gpu", marks=pytest.mark.any_gpu)])
def kernels(request):
    """For cases that are too slow to run on every back end."""
    name = backends.local_gpu_backend() if request.param == "gpu" else "emulate"
    if name == "emulate":
        request.getfixturevalue("host_compiler")
    with jk.use(name):
        yield torch.device(backends.toolchain(name).device_type)


@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "dim", "window"),
    [(BF16, 16, (12, 12)), (BF16, 30, (4, 4)), (FP16, 24, (7, 7)), (FP16, 64, (7, 7)), (FP32, 32, (7, 7)),
     (FP32, 48, (7, 7)), (BF16, 40, (9, 9))],
)  # fmt: skip
def test_every_dtype_and_head_width(kernels, dtype, dim, window):
    inputs = operands((window[0] + 1, window[1]), window, dim=dim, dtype=dtype)
    assert_as_accurate_as_eager(inputs, kernels, window=window, shift=(2, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "cosine"), [(BF16, False), (FP16, True)])
def test_the_tensor_core_path_in_the_ptx_emulator(cuda_compiler, dtype, cosine):
    inputs = operands((9, 5), (7, 7), dtype=dtype, cosine=cosine)
    with jk.use("emulate", emulator="ptx", check=True), backends.record_backends() as ran:
        assert_as_accurate_as_eager(inputs, "cpu", window=(7, 7), shift=(3, 3), cosine=cosine)
    assert ran.emulator == "ptx"


@pytest.mark.slow
@pytest.mark.sanitize
def test_the_largest_window(kernels):
    assert_as_accurate_as_eager(operands((23, 24), (24, 24), heads=1), kernels, window=(24, 24), shift=(12, 0))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [variant for variant in FAMILIES if variant != DEFAULT_VARIANT], ids=str)
def test_each_variant_passes_its_self_test(kernels, variant):
    passed, faults = selftest("window_attention", backends.toolchain(backends.current_choice()), variant)
    assert (sorted(passed), faults) == (sorted(variant.instances()), [])


@pytest.mark.sanitize
@pytest.mark.parametrize("window", [(4, 4), (9, 8)])
def test_blocks_that_take_several_windows_give_the_same_bits_every_time(kernels, monkeypatch, request, window):
    for name in ("FORWARD_BLOCKS", "BACKWARD_BLOCKS"):
        monkeypatch.setattr(plan, name, 2)
    for cached in (plan.plan_forward, plan.plan_backward):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    inputs, options = operands((3, 5), window, heads=1, batch=3), {"window": window, "shift": (1, 2)}
    assert_as_accurate_as_eager(inputs, kernels, **options)
    run = partial(results, fused, [tensor.to(kernels) for tensor in inputs], randn(3, 3, 5, 32), **options)
    assert all(map(torch.equal, run(), run()))


def test_operands_may_have_any_strides_alignment_and_dtype(kernels):
    qkv, bias, scale, padding = dense = [tensor.to(kernels) for tensor in operands((5, 6), (4, 4))]
    strided = [
        qkv.transpose(1, 2).contiguous().transpose(1, 2),
        bias.float().permute(2, 1, 0).contiguous().permute(2, 1, 0),
        scale.float().repeat_interleave(2)[::2],
        misaligned(padding.float()),
    ]
    run = partial(results, fused, window=4, shift=1)
    expected = run(dense, qkv.new_ones(1, 5, 6, 64))
    for inputs in (strided, [misaligned(qkv), *dense[1:]]):
        got = run(inputs, qkv.new_ones(()).expand(1, 5, 6, 64))
        assert [tensor.dtype for tensor in got[1:]] == [tensor.dtype for tensor in inputs]
        assert all(torch.equal(one.to(BF16), other) for one, other in zip(got, expected, strict=True))


@pytest.mark.parametrize("cosine", [False, True])
def test_the_defaults_are_no_bias_zero_padding_and_the_usual_scale(kernels, cosine):
    qkv, bias, _, padding = (tensor.to(kernels) for tensor in operands((5, 6), (4, 4)))
    scale = torch.full((2,), 1.0 if cosine else 32**-0.5, device=kernels)
    dout, options = randn(1, 5, 6, 64), {"window": 4, "shift": 0, "cosine": cosine}
    expected = results(fused, [qkv, bias * 0, scale, padding * 0], dout, **options)
    assert all(map(torch.equal, results(jk.window_attention, [qkv], dout, **options), expected))


def test_a_bias_may_mask_whole_tiles_and_rows(kernels):
    qkv, bias, scale, padding = operands((9, 8), (9, 8), heads=1)
    bias = bias.float()
    bias[:, :, :64], bias[:, 5] = -math.inf, torch.finfo(FP32).min
    inputs, options = [qkv, bias, scale, padding], {"window": (9, 8), "shift": (0, 0)}
    expected = results(by_definition, [tensor.float() for tensor in inputs], dout := randn(1, 9, 8, 32), **options)
    got = results(fused, [tensor.to(kernels) for tensor in inputs], dout, **options)
    for one, other in zip(got[:3], expected, strict=False):
        assert l2_error(one, other) <= torch.finfo(BF16).eps * other.norm()


def test_a_nan_stays_in_its_window(kernels):
    qkv = randn(1, 4, 8, 3, 1, 32)
    qkv[0, 1, 1, 1, 0, 0] = math.nan
    assert jk.window_attention(qkv.to(kernels), 4).isnan().all(-1).tolist() == [[[True] * 4 + [False] * 4] * 4]


def test_only_the_gradients_that_are_needed_are_summed(backend, launches):
    skip_on_reference()
    qkv, bias, scale, padding = (tensor.to(backend) for tensor in operands((3, 3), (4, 4), heads=1))
    fused(qkv.requires_grad_(), bias, scale, padding, window=4, shift=0).sum().backward()
    names = [name.partition("<")[0] for name, _ in launches]
    assert names[-4:] == ["pack_bias", "forward", "pack_bias", "backward_one_tile"]


def test_a_wide_bias_gradient_is_not_summed_eight_columns_to_a_block(kernels, launches):
    inputs, options = operands((2, 3), (8, 8), heads=17, dim=8, batch=2), {"window": (8, 8), "shift": (0, 0)}
    assert_as_accurate_as_eager(inputs, kernels, **options)
    assert [name for name, _ in launches].count("sum_partials") == 2  # the scale's and the padding's


def test_an_empty_batch(backend):
    inputs = [tensor.to(backend) for tensor in operands((5, 6), (4, 4), batch=0)]
    out, dqkv, *sums = results(fused, inputs, randn(0, 5, 6, 64), window=4, shift=1)
    assert (out.shape, dqkv.shape) == ((0, 5, 6, 64), inputs[0].shape)
    assert not any(gradient.any() for gradient in sums)


@pytest.mark.parametrize("cosine", [False, True])
def test_second_derivatives_come_from_the_reference(cosine):
    options = {"window": (2, 2), "shift": (0, 1), "cosine": cosine}

    def penalty_gradients(function, inputs):
        leaves = [tensor.requires_grad_() for tensor in inputs]
        first = torch.autograd.grad(function(*leaves, **options).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    inputs = operands((3, 2), (2, 2), dim=4, dtype=FP32)
    expected = penalty_gradients(by_definition, map(as_float64, inputs))
    for got, wanted in zip(penalty_gradients(fused, inputs), expected, strict=True):
        assert l2_error(got, wanted) <= 1e-5 * wanted.norm()


def test_autocast_does_not_change_the_result():
    inputs = operands((5, 6), (4, 4), dtype=FP32)
    with torch.autocast("cpu", BF16):
        out = fused(*inputs, window=4, shift=1)
    assert torch.equal(out, fused(*inputs, window=4, shift=1))


@pytest.mark.slow
def test_opcheck_and_a_full_graph(kernels):
    inputs = [tensor.to(kernels).requires_grad_() for tensor in operands((3, 5), (4, 4), heads=1, dim=12)]
    arguments = (*inputs, [4, 4], [1, 2], 1.0, True, True, -100.0, backends.current_choice())
    torch.library.opcheck(torch.ops.jit_kernels.window_attention.default, arguments)
    run = partial(results, inputs=inputs, dout=randn(1, 3, 5, 12), window=4, shift=(1, 2))
    assert all(map(torch.equal, run(torch.compile(fused, fullgraph=True, backend="aot_eager")), run(fused)))


@pytest.mark.gpu
def test_fp32_uses_tf32_only_if_torch_may(monkeypatch):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    inputs, options = operands((14, 14), (7, 7), dtype=FP32), {"window": (7, 7), "shift": (3, 3)}
    expected, errors = by_definition(*map(as_float64, inputs), **options), {}
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = l2_error(fused(*(t.cuda() for t in inputs), **options), expected) / expected.norm()
    assert errors["ieee"] < 1e-6 < 1e-5 < errors["tf32"] < 1e-3


@pytest.mark.gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 28 << 30:
        pytest.skip("needs 28 GiB")
    image = randn(1, 56, 56, 3, 3, 32, device="cuda")
    run = partial(results, jk.window_attention, window=7, shift=3)
    expected = run([image], dout := randn(1, 56, 56, 96, device="cuda"))
    got = run([image.repeat(4800, 1, 1, 1, 1, 1)], dout.repeat(4800, 1, 1, 1))
    assert all(torch.equal(one[-1:], other) for one, other in zip(got, expected, strict=True))


QKV = torch.zeros(1, 8, 8, 3, 2, 16)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((QKV.flatten(-3), 4), {}, ValueError, r"qkv is \(1, 8, 8, 96\).*unflatten"),
        ((QKV.numpy(), 4), {}, TypeError, "qkv must be a tensor, not ndarray"),
        ((QKV.long(), 4), {}, TypeError, "qkv is torch.int64"),
        ((QKV[:, :0], 4), {}, ValueError, "only its batch may be empty"),
        ((QKV.repeat(1, 1, 1, 1, 1, 5), 4), {}, ValueError, "at most 64 channels"),
        ((QKV, (24, 25)), {}, ValueError, "600 tokens, and the limit is 576"),
        ((QKV, (2, 4, 4)), {}, ValueError, "there are 2 spatial axes"),
        ((QKV, 4, -2), {}, ValueError, r"shift is \(-2, -2\).*rolled by -shift"),
        ((QKV, 4, 4), {}, ValueError, "less than the window"),
        ((QKV, 4), {"bias": torch.zeros(49, 2)}, ValueError, r"bias is \(49, 2\).*\(2, 16, 16\)"),
        ((QKV, 4), {"bias": torch.zeros(2, 16, 16).bool()}, TypeError, "bias is torch.bool"),
        ((QKV, 4), {"bias": torch.zeros(2, 16, 16, device="meta")}, ValueError, "bias is on meta"),
        ((QKV, 4), {"padding": torch.zeros(96)}, ValueError, r"padding is \(96,\).*\(3, 2, 16\)"),
        ((QKV, 4), {"scale": torch.ones(2, 1, 1)}, ValueError, r"scale is \(2, 1, 1\).*\(2,\)"),
        ((QKV, 4), {"scale": "1"}, TypeError, "scale must be a number"),
        ((QKV, 4), {"scale": math.nan}, ValueError, "scale is nan"),
    ],
)
@pytest.mark.parametrize("name", ["reference", "emulate"])
def test_bad_input_is_named(host_compiler, name, arguments, options, error, message):
    with jk.use(name), pytest.raises(error, match=message):
        jk.window_attention(*arguments, **options)
