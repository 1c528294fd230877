"""What only inference may skip: GELU's own pass, copies around attention, and converting RoPE's tables again."""

import copy
import weakref
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers.transformer_krea2 import Krea2TransformerBlock
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.patches.diffusers import fused
from workbench.traffic.meta_as_gpu import meta_as_gpu


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.written_in_place = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
        self.written_in_place += func is torch.ops.aten.addmm.out
        return func(*args, **kwargs or {})


def patched_gelu(device, dtype=torch.bfloat16):
    block = JointTransformerBlock(64, 2, 32).to(device, dtype)
    wb.patch(block)
    return block.ff.net[0], torch.randn(2, 300, 64, dtype=dtype, device=device)


@pytest.mark.parametrize("obstacle", [None, "training", "a hook", "fp32", "autocast to fp16", "the exact form"])
def test_gelu_runs_in_the_matmuls_epilogue_unless_that_would_change_something(obstacle):
    gelu, x = patched_gelu("meta", torch.float32 if obstacle == "fp32" else torch.bfloat16)
    gelu.approximate = "none" if obstacle == "the exact form" else "tanh"
    if obstacle == "a hook":
        gelu.proj.register_forward_hook(lambda *_: None)
    autocast = torch.autocast("cpu", torch.float16, enabled=obstacle == "autocast to fp16")
    with torch.set_grad_enabled(obstacle == "training"), autocast, OpNames() as ops:
        assert gelu(x).shape == (2, 300, 256)
    assert (ops.names["_addmm_activation"], ops.names["gelu"]) == ((0, 1) if obstacle else (1, 0))


@torch.no_grad()
def test_torchs_flop_counter_still_sees_the_layer_before_the_gelu():
    gelu, x = patched_gelu("meta")
    with FlopCounterMode(display=False) as counter:
        gelu(x)
    assert counter.get_total_flops() == 2 * x.numel() * 256


@pytest.mark.gpu
@torch.no_grad()
def test_gelu_in_the_epilogue_errs_no_more_than_the_stock_one():
    gelu, x = patched_gelu("cuda")
    x = 3 * x.transpose(0, 1)
    exact = copy.deepcopy(gelu).double()(x.double())
    assert (gelu(x) - exact).norm() <= (gelu.gelu(gelu.proj(x)) - exact).norm()


def joint_attention(device, monkeypatch, dtype=torch.float32):
    """The stock layer, the patched one, and inputs whose image is just large enough to be projected by sample."""
    monkeypatch.setattr(fused, "_MIN_ELEMENTS_PER_MATMUL", 40 * 64)
    stock = JointTransformerBlock(64, 2, 32, qk_norm="rms_norm").to(device, dtype)
    wb.patch(patched := copy.deepcopy(stock))
    return stock.attn, patched.attn, [torch.randn(3, tokens, 64, device=device, dtype=dtype) for tokens in (40, 7)]


@pytest.mark.parametrize("obstacle", [None, "training", "hooks", "autocast", "a small image"])
def test_an_images_tokens_are_not_copied_around_attention_unless_that_would_change_something(obstacle, monkeypatch):
    stock, patched, (image, text) = joint_attention("cpu", monkeypatch)
    image = image[:, :39] if obstacle == "a small image" else image
    for layer in (stock.to_v, stock.to_out[0], patched.to_v, patched.to_out[0]) if obstacle == "hooks" else ():
        layer.register_forward_hook(lambda _, __, output: 2 * output)
    with torch.set_grad_enabled(obstacle == "training"), torch.autocast("cpu", enabled=obstacle == "autocast"):
        with OpNames() as ops:
            results = patched(image, text)
        tolerances = {"atol": 2**-7, "rtol": 2**-6} if obstacle == "autocast" else {}
        torch.testing.assert_close(results, stock(image, text), **tolerances)
    assert ops.written_in_place == (0 if obstacle else 2 * 3)


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_card_projecting_by_sample_errs_no_more_than_the_stock_layer(monkeypatch):
    stock, patched, inputs = joint_attention("cuda", monkeypatch, torch.bfloat16)
    exact = copy.deepcopy(stock).double()(*(x.double() for x in inputs))
    for ours, theirs, expected in zip(patched(*inputs), stock(*inputs), exact, strict=True):
        assert (ours - expected).norm() <= 1.25 * (theirs - expected).norm()


@torch.no_grad()
def test_the_roofline_counts_the_same_flops_by_sample(monkeypatch):
    stock, patched, inputs = joint_attention("cpu", monkeypatch)
    ours, theirs = (
        sum(row.flops for row in wb.traffic.profile(layer, *inputs).rows if "mm" in row.name)
        for layer in (patched, stock)
    )
    assert ours == pytest.approx(theirs, rel=0.01)
    assert ours >= 2 * 4 * 3 * 47 * 64 * 64


def test_inference_leaves_nothing_that_stops_training_or_swapping_a_weight(monkeypatch):
    _, patched, inputs = joint_attention("cpu", monkeypatch)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            patched(*inputs)
        with mode(), OpNames() as ops:
            patched(*inputs)
        assert not ops.names["eye"]
    torch.utils.swap_tensors(patched.norm_q.weight, torch.nn.Parameter(torch.ones(32)))
    patched(*inputs)[0].sum().backward()
    assert patched.norm_q.weight.grad.any()


def grouped_attention(device, dtype, monkeypatch):
    """The stock layer, the patched one, an input, a mask, and the number of k's heads in each attention call."""
    stock = Krea2TransformerBlock(512, 8, 8, 2, 1e-5).to(device, dtype)
    wb.patch(patched := copy.deepcopy(stock))
    heads, attend = [], fused.attend
    monkeypatch.setattr(fused, "attend", lambda *args: heads.append(args[1][1].shape[2]) or attend(*args))
    mask = torch.arange(40, device=device) < torch.tensor([40, 9], device=device).view(2, 1, 1, 1)
    return stock.attn, patched.attn, torch.randn(2, 40, 512, device=device, dtype=dtype), mask, heads


@pytest.mark.parametrize("obstacle", [None, "training", "no fused kernel", "its back end", "the active back end"])
def test_k_and_v_are_repeated_only_where_no_fused_kernel_shares_them(obstacle, monkeypatch):
    stock, patched, x, mask, heads = grouped_attention("cpu", torch.float32, monkeypatch)
    if obstacle == "its back end":
        patched.set_attention_backend("_native_math")
    contexts = {
        "no fused kernel": sdpa_kernel(SDPBackend.MATH),
        "the active back end": attention_backend("_native_math"),
    }
    with torch.set_grad_enabled(obstacle == "training"), contexts.get(obstacle, nullcontext()):
        torch.testing.assert_close(patched(x, mask), stock(x, mask))
    assert heads == [8 if obstacle else 2]


@torch.no_grad()
def test_a_memory_plan_repeats_k_and_v_since_its_card_may_have_no_kernel_that_shares_them(monkeypatch):
    _, patched, x, mask, heads = grouped_attention("meta", torch.bfloat16, monkeypatch)
    with meta_as_gpu():
        patched(x), patched(x, mask)
    assert heads == [8, 8]


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@torch.no_grad()
def test_on_a_card_sharing_k_and_v_errs_no_more_than_the_stock_layer(kernel, is_masked, monkeypatch):
    stock, patched, x, mask, _ = grouped_attention("cuda", torch.bfloat16, monkeypatch)
    mask = mask if is_masked else None
    exact = copy.deepcopy(stock).float()(x.float(), mask)
    with sdpa_kernel([getattr(SDPBackend, kernel), SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        assert (patched(x, mask) - exact).norm() <= 1.25 * (stock(x, mask) - exact).norm()


def test_rope_matrices_are_made_once_and_follow_their_tables():
    cos, sin = torch.randn(2, 5, 8).unbind()
    first = fused.matrices_of_pair(cos, sin)
    assert fused.matrices_of_pair(cos, sin) is first
    assert torch.equal(fused.matrices_of_pair(cos, -sin)[..., 1, 0], -first[..., 1, 0])
    fused.matrices_of_pair(cos, sin)
    sin.mul_(2)
    assert torch.equal(fused.matrices_of_pair(cos, sin)[..., 1, 0], 2 * first[..., 1, 0])
    kept = weakref.ref(fused.matrices_of_pair(cos, sin))
    del cos
    assert kept() is None


def test_rope_matrices_stay_out_of_traces():
    cos, sin, other = torch.randn(3, 5, 8).unbind()
    with FakeTensorMode(allow_non_fake_inputs=True):
        fused.matrices_of_pair(cos, sin)
    assert type(fused.matrices_of_pair(cos, sin)) is torch.Tensor
    graph = make_fx(fused.matrices_of_pair)(cos, sin)
    assert torch.equal(graph(other, sin), fused.matrices_of_pair(other, sin))


def test_rope_matrices_from_inference_do_not_reach_training():
    cos, sin = torch.randn(5, 8), torch.randn(5, 8)
    with torch.inference_mode():
        fused.matrices_of_pair(cos, sin)
    assert not fused.matrices_of_pair(cos, sin).is_inference()
    assert fused.matrices_of_pair(cos, sin.requires_grad_()).requires_grad
