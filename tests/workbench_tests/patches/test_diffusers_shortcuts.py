"""What only inference may skip: GELU's own pass, and converting RoPE's tables again in each block."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from diffusers.models.attention import JointTransformerBlock
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.patches.diffusers import fused


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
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
