"""With `fuse=True`, a Swin computes what the stock one does, in far fewer steps."""

import re
import weakref
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import workbench as wb
from workbench.patches.fused_swin.block import run_block
from workbench.patches.fused_swin.stream import Stream

from .tiny_swins import (
    BLOCKS,
    assert_equal_to_rounding,
    assert_trains_alike,
    build_fusable,
    every_library,
    every_swin,
    logits,
    logits_and_gradients,
    patched_copy,
)

pytestmark = pytest.mark.filterwarnings("error::jit_kernels.FallbackWarning")
every_timm = pytest.mark.parametrize("kind", ["timm", "timm_v2", "timm_cr"])
every_transformers = pytest.mark.parametrize("kind", ["transformers", "transformers_v2"])
WATCHED = re.compile(r"Swin\w*(Block|BlockV2|Layer|Stage|MLP|Intermediate)|\w*PatchMerging\w*|Mlp|MLP|Conv.d")


def pair(kind, device, *args, **options):
    stock, x = build_fusable(kind, device, *args, **options)
    return patched_copy(stock, fuse=True), stock, x


@every_swin
@pytest.mark.parametrize("size", [(64, 32), (44, 52)], ids=["tall", "odd and padded"])
def test_training_drops_the_same_and_gives_the_same_gradients(kind, size, device, fused_calls):
    fused, stock, x = pair(kind, device, size)
    assert_trains_alike(fused.train(), stock.train(), x)
    assert fused_calls.count("window_attention") == BLOCKS


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [
        *((kind, (24, 56), {}) for kind in ("timm", "timm_cr", "torchvision", "torchvision_v2", "transformers_v2")),
        ("timm", (24, 32), {"always_partition": True}),
        ("timm", (40, 56), {"window_size": [3, 8], "head_dim": 6, "qkv_bias": False}),
        ("timm_v2", (64, 32), {"strict_img_size": True, "qkv_bias": False}),
        ("timm_cr", (40, 48), {"extra_norm_period": 1}),
        ("torchvision", (42, 55), {"window_size": [3, 8]}),
        ("transformers", (42, 55), {"qkv_bias": False, "attn_implementation": "sdpa"}),
        ("transformers_v2", (42, 55), {"qkv_bias": False}),
    ],
    ids=str,
)
def test_small_maps_and_other_settings_agree(kind, size, options, device):
    assert_trains_alike(*pair(kind, device, size, **options))


@pytest.mark.parametrize("kind", ["timm_v2", "torchvision_v2", "transformers_v2"])
def test_the_largest_logit_scale_overcomes_the_mask_as_it_does_in_the_library(kind, device):
    stock, x = build_fusable(kind, device)
    for name, parameter in stock.named_parameters():
        if name.endswith("logit_scale"):
            torch.nn.init.constant_(parameter, 4.6)  # a scale of 99.5
    assert_equal_to_rounding(logits(patched_copy(stock, fuse=True), x), logits(stock, x))


@pytest.mark.parametrize("shape", [(1, 24, 56), (2, 12, 12), (9, 20, 36)], ids=str)
def test_a_small_clip_shrinks_the_window(shape, device):
    fused, stock, x = pair("torchvision_3d", device)
    assert_trains_alike(fused, stock, x.new_empty(1, 3, *shape).normal_())


@every_timm
@pytest.mark.filterwarnings("ignore::UserWarning:timm.layers.interpolate")
def test_timm_follows_the_input_size(kind, device):
    fused, stock, x = pair(kind, "cpu")
    for model in (fused, stock):
        model.float().set_input_size(img_size=(48, 72), window_size=(4, 4) if kind == "timm_cr" else (3, 3))
        model.to(device, torch.float64)
    for size in [(48, 72), (40, 104), (16, 24)]:
        x = x.new_empty(1, 3, *size, device=device).normal_()
        assert_equal_to_rounding(fused(x), stock(x))


@pytest.mark.parametrize(
    ("kind", "unfused_adds"),
    [("timm", 0), ("timm_v2", 0), ("torchvision", 0), ("torchvision_3d", 0), ("transformers", 1)],
)
def test_every_norm_and_residual_add_is_in_a_kernel(kind, unfused_adds, device, fused_calls, monkeypatch):
    """transformers' last stage hands its sum to the encoder."""
    from workbench.patches.fused_swin.stream import Stream

    def total(stream, total=Stream.total):
        adds.append(stream.residual is not None and stream.post_norm is None)
        return total(stream)

    adds, (fused, _, x) = [], pair(kind, device)
    monkeypatch.setattr(Stream, "total", total)
    fused(x)
    assert fused_calls.count("add_layer_norm") == sum(isinstance(m, torch.nn.LayerNorm) for m in fused.modules())
    assert sum(adds) == unfused_adds


@every_timm
def test_timm_gives_the_same_features(kind, device, fused_calls):
    from timm.models import FeatureListNet

    fused, stock, x = pair(kind, device, (44, 52))
    assert_equal_to_rounding(fused.forward_intermediates(x, norm=True), stock.forward_intermediates(x, norm=True))
    features_only = FeatureListNet(stock, (0, 1), flatten_sequential=True)
    assert_equal_to_rounding(patched_copy(features_only, fuse=True)(x), features_only(x))
    assert fused_calls.count("window_attention") == 2 * BLOCKS


@every_transformers
def test_transformers_gives_the_same_hidden_states_and_feature_maps(kind, device, fused_calls):
    from transformers import AutoBackbone

    fused, stock, x = pair(kind, device, (44, 52))
    assert_equal_to_rounding(*(dict(model(x, output_hidden_states=True)) for model in (fused, stock)))
    stock.config.out_indices = [0, 1, 2]
    backbone = AutoBackbone.from_config(stock.config).to(x).eval()
    assert_equal_to_rounding(patched_copy(backbone, fuse=True)(x).feature_maps, backbone(x).feature_maps)
    assert fused_calls.count("window_attention") == 2 * BLOCKS


@every_swin
def test_hooks_between_the_fused_layers_see_the_same(kind, device, fused_calls):
    """Values in float64, and dtypes under autocast."""

    def outputs(model, x):
        seen = {}
        for name, module in model.named_modules():
            if WATCHED.fullmatch(type(module).__name__):
                module.register_forward_hook(lambda *io, name=name: seen.update({name: io[2]}))
        model(x)
        return {name: output[0] if isinstance(output, tuple) else output for name, output in seen.items()}

    fused, stock, x = pair(kind, device, (44, 52))
    got, expected = outputs(fused, x), outputs(stock, x)
    assert len(got) > 2 * BLOCKS
    assert fused_calls.count("window_attention") == BLOCKS
    assert_equal_to_rounding(got, expected)
    with torch.autocast(device.type, torch.bfloat16):
        got, expected = (outputs(model.float(), x.float()) for model in (fused, stock))
    assert {name: got[name].dtype for name in got} == {name: expected[name].dtype for name in got}


@every_library
@pytest.mark.parametrize("reentrant", [True, False])
def test_trains_inside_a_checkpoint(kind, reentrant, device):
    def run(model, x):
        return checkpoint(logits, model, x, use_reentrant=reentrant)

    fused, stock, x = pair(kind, device, (32, 40))
    assert_trains_alike(fused.train(), stock.train(), x.requires_grad_(), run)


@pytest.mark.parametrize(("kind", "reentrant"), [("timm", False), ("torchvision_v2", True)])
def test_a_checkpoint_under_autocast_recomputes_the_ops_themselves(kind, reentrant, device):
    """float64, which the other tests use, bypasses the ops' own backward."""
    fused, _, x = pair(kind, device, (32, 40))
    fused, x, autocast = fused.float().train(), x.float().requires_grad_(), torch.autocast(device.type, torch.bfloat16)
    got = logits_and_gradients(fused, x, autocast(partial(checkpoint, logits, use_reentrant=reentrant)))
    torch.testing.assert_close(got, logits_and_gradients(fused, x, autocast(logits)))


@pytest.mark.parametrize("kind", ["timm", "timm_v2", "timm_cr", "transformers", "transformers_v2"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # older releases need it
def test_the_librarys_checkpointing_recomputes_fused_blocks(kind, device, fused_calls):
    fused, stock, x = pair(kind, device, (32, 40))
    for model in (fused.train(), stock.train()):
        model.set_grad_checkpointing() if kind.startswith("timm") else model.gradient_checkpointing_enable()
    assert_trains_alike(fused, stock, x)
    assert fused_calls.count("window_attention") >= 2 * BLOCKS


@every_library
@pytest.mark.usefixtures("process_group")
def test_trains_under_ddp(kind, device, fused_calls):
    _, stock, x = pair(kind, device, (32, 40))
    wb.patch(wrapped := DistributedDataParallel(patched_copy(stock.train())), fuse=True)
    for _ in range(2):  # DDP rebuilds its buckets after the first step
        assert_trains_alike(wrapped, stock, x)
    assert fused_calls.count("window_attention") == 2 * BLOCKS


@pytest.mark.parametrize("kind", ["timm", "transformers_v2"])
@pytest.mark.slow
def test_compiles_to_one_graph(kind, device, compile_fullgraph):
    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    graphs, (fused, stock, x) = [], pair(kind, device, (40, 48))
    with torch.no_grad():
        got = logits(compile_fullgraph(fused.float(), record), x.float())
    torch.testing.assert_close(got.double(), logits(stock, x), rtol=1e-3, atol=1e-3)
    assert [code.count("jit_kernels.window_attention.default(") for code in graphs] == [BLOCKS]


@torch.no_grad()
def test_a_block_frees_attentions_result_before_the_mlp_runs():
    results, held = [], []

    def branch(x):
        held.append([result() is not None for result in results])
        results.append(weakref.ref(result := 2 * x))
        return result

    run_block(Stream(torch.randn(2, 8, 8, 16)), [branch] * 2, [torch.nn.LayerNorm(16)] * 2, [None] * 2, post_norm=False)
    assert held == [[], [False]]
