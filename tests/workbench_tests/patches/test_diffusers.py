"""Patched diffusion transformers."""

import copy
import pickle
import re
import sys
import warnings
import weakref
from collections import Counter
from unittest.mock import ANY

import pytest
import torch
from accelerate import cpu_offload
from click.testing import CliRunner
from diffusers import FirstBlockCacheConfig, UNet2DConditionModel
from diffusers.hooks import apply_group_offloading
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.transformers import transformer_flux2, transformer_krea2, transformer_z_image
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jit_kernels as jk
import workbench as wb
from workbench.cli import main
from workbench.patches.diffusers import SWAPS, fused, tiny_models
from workbench.traffic.meta_as_gpu import meta_as_gpu

MODELS = tiny_models.EXAMPLES
KERNEL_CALLS = {
    "flux": {"adaln": 11, "rms_rope": 6},
    "flux2": {"adaln": 11, "rms_rope": 6},
    "qwen": {"adaln": 9, "rms_rope": 4},
    "sd3": {"adaln": 9, "rms_rope": 5},
    "z_image": {"adaln": 8, "rms_rope": 4},
    "krea2": {"adaln": 10, "rms_rope": 4},
    "wan": {"adaln": 14},
}
COUNTED_AS = dict.fromkeys(("adaln", "rms_adaln", "add_adaln"), "adaln")
COUNTED_AS |= dict.fromkeys(("rms_rope", "rms_rope_into"), "rms_rope")
only_flux = pytest.mark.parametrize("pair", ["flux"], indirect=True)


def moved(value, to):
    if isinstance(value, dict):
        return {key: moved(item, to) for key, item in value.items()}
    return (
        [moved(item, to) for item in value]
        if isinstance(value, list)
        else value.to(to)
        if torch.is_tensor(value)
        else value
    )


class ModelPair:
    """A stock model, a copy of it to patch, their inputs, and a count of the fused kernels' calls."""

    def __init__(self, name, device):
        self.stock, inputs = tiny_models.example(name)
        self.model = copy.deepcopy(self.stock.to(device))
        self.name, self.inputs = name, moved(inputs, device)
        self.device, self.all_calls, self.calls = (
            device,
            KERNEL_CALLS.get(name, KERNEL_CALLS[name.split()[0]]),
            Counter(),
        )

    def apply_to_both(self, change):
        for model in (self.stock, self.model):
            torch.manual_seed(1)
            change(model)

    def run(self, model, dtype=torch.float32):
        cast = (
            "hidden_states",
            "encoder_hidden_states",
            "encoder_hidden_states_image",
            "pooled_projections",
            "x",
            "cap_feats",
        )
        return tiny_models.run(model, {k: moved(v, dtype) if k in cast else v for k, v in self.inputs.items()})

    def assert_same(self, calls=None, model=None):
        self.calls.clear()
        with torch.no_grad():
            torch.testing.assert_close(self.run(model or self.model), self.run(self.stock), rtol=1e-4, atol=1e-5)
        assert self.calls == (self.all_calls if calls is None else calls)

    def assert_same_gradients(self):
        self.apply_to_both(lambda model: self.run(model).sin().sum().backward())
        ours, theirs = (
            {n: 0 * p.data if p.grad is None else p.grad for n, p in model.named_parameters()}
            for model in (self.model, self.stock)
        )
        assert any(gradient.any() for gradient in theirs.values())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.fixture(params=MODELS)
def pair(request, device, monkeypatch):
    pair = ModelPair(request.param, device)

    def counted(kernel, kind):
        return lambda *args, **options: pair.calls.update([kind]) or kernel(*args, **options)

    for name, kind in COUNTED_AS.items():
        monkeypatch.setattr(fused, name, counted(getattr(fused, name), kind))
    return pair


def test_every_norm_is_fused_until_the_patch_is_undone(pair):
    patch = wb.patch(pair.model)
    assert patch.left_alone == {}
    pair.assert_same()
    pair.assert_same(model=pickle.loads(pickle.dumps(pair.model)))
    assert list(pair.model.state_dict()) == list(pair.stock.state_dict())
    patch.undo()
    pair.assert_same({})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_match_the_stock_model(pair, checkpointing):
    wb.patch(pair.model)
    if checkpointing:
        pair.model.enable_gradient_checkpointing()
    pair.assert_same_gradients()


def test_the_emulated_kernels_give_the_same_gradients(pair, lacking):
    pair.apply_to_both(lambda model: model.cpu())
    pair.inputs = moved(pair.inputs, "cpu")
    wb.patch(pair.model)
    try:
        with jk.use("emulate"):
            pair.assert_same()
            pair.assert_same_gradients()
    except jk.BackendError as error:
        lacking(f"the emulator: {error}")


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_it_is_as_close_to_float32_as_the_stock_model(pair, autocast):
    expected, dtype = pair.run(pair.stock), torch.float32 if autocast else torch.bfloat16
    wb.patch(pair.model)
    with torch.autocast(pair.device.type, torch.bfloat16, enabled=autocast):
        ours, theirs = (pair.run(model.to(dtype), dtype) for model in (pair.model, pair.stock))
    assert ours.dtype == theirs.dtype
    assert (ours - expected).norm() < 1.2 * (theirs - expected).norm()  # most of either is the matrix products'


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_trains(pair, patch_first):
    targets = ["to_q", "to_k", "add_q_proj", "to_out.0", "norm1.linear", "img_mod.1", "w1", "gate", "to_qkv_mlp_proj"]
    if patch_first:
        wb.patch(pair.model)
    pair.apply_to_both(
        lambda model: model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    )
    if not patch_first:
        wb.patch(pair.model)
    pair.assert_same()
    pair.assert_same_gradients()


@pytest.mark.parametrize("pair", ["flux", "flux2", "wan from an image"], indirect=True)
@pytest.mark.parametrize("patch_first", [False, True])
def test_fused_qkv_projections(pair, patch_first):
    steps = [lambda: wb.patch(pair.model), lambda: pair.apply_to_both(lambda model: model.fuse_qkv_projections())]
    for step in steps if patch_first else steps[::-1]:
        step()
    pair.assert_same()
    pair.assert_same_gradients()
    assert next(p for name, p in pair.model.named_parameters() if name.endswith("to_qkv.weight")).grad.any()


@pytest.mark.parametrize("pair", [name for name in MODELS if name != "sd3"], indirect=True)  # which has no choice
def test_the_chosen_attention_back_end_is_used(pair, monkeypatch):
    chosen, dispatch = [], fused.dispatch_attention_fn
    monkeypatch.setattr(
        fused, "dispatch_attention_fn", lambda *a, **k: chosen.append(k["backend"]) or dispatch(*a, **k)
    )
    wb.patch(pair.model)
    pair.model.set_attention_backend("_native_math")
    try:
        pair.assert_same()
    finally:
        pair.model.set_attention_backend("native")  # it is also the process's default
    assert set(chosen) == {"_native_math"}


@pytest.mark.parametrize("pair", ["flux", "qwen"], indirect=True)
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("ignore::jit_kernels.FallbackWarning")
def test_a_custom_processor_stays_and_is_named(pair, patch_first):
    class Doubled(type(pair.model.transformer_blocks[0].attn.processor)):
        def __call__(self, attn, hidden_states, *args, image_rotary_emb=None, **kwargs):
            rope = {} if args else {"image_rotary_emb": image_rotary_emb}
            return super().__call__(attn, 2 * hidden_states, *args, **rope, **kwargs)

    if patch_first:
        wb.patch(pair.model)
    pair.apply_to_both(lambda model: model.transformer_blocks[0].attn.set_processor(Doubled()))
    pair.assert_same(pair.all_calls | {"rms_rope": pair.all_calls["rms_rope"] - 2} if patch_first else {})
    patch = wb.patch(pair.model)
    assert patch.left_alone == {"transformer_blocks.0.attn": "it keeps its custom attention processor, Doubled"}
    pair.assert_same(pair.all_calls | {"rms_rope": pair.all_calls["rms_rope"] - 2})
    patch.undo()
    assert list(map(type, pair.model.modules())) == list(map(type, pair.stock.modules()))


@only_flux
def test_an_ip_adapters_third_result_is_added(pair):
    def adapt(model):
        model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 8, device=pair.device))

    pair.apply_to_both(adapt)
    wb.patch(pair.model)
    pair.inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 4, 8, device=pair.device)]}
    pair.assert_same({"adaln": 11})


@only_flux
def test_a_processor_that_was_changed_in_the_library_is_noticed(pair, monkeypatch):
    monkeypatch.setattr(FluxAttnProcessor, "__call__", lambda *_: None)
    assert (
        "unknown or modified; it was tested with 0.39 to 0.44"
        in wb.patch(pair.model).left_alone["transformer_blocks.0.attn"]
    )


@pytest.mark.parametrize("pair", ["qwen", "sd3", "z_image"], indirect=True)
def test_a_norm_that_was_changed_in_the_library_is_noticed(pair, monkeypatch):
    monkeypatch.setattr("diffusers.models.normalization.RMSNorm.forward", lambda _, x: x)
    wb.patch(pair.model)
    pair.assert_same(ANY)


@only_flux
@pytest.mark.filterwarnings("ignore::jit_kernels.FallbackWarning")
def test_a_hook_on_a_fused_layer_still_runs(pair):
    wb.patch(pair.model)
    for layer in ("attn.norm_k", "norm2", "norm1.norm"):
        pair.apply_to_both(
            lambda m, layer=layer: (
                m.transformer_blocks[0].get_submodule(layer).register_forward_hook(lambda *io: 2 * io[2])
            )
        )
    pair.assert_same({"adaln": 8, "rms_rope": 4})
    assert "norm_k has a hook" in wb.patch(pair.model).left_alone["transformer_blocks.0.attn"]


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("offload", ["sequential", "leaf_level", "block_level"])
@pytest.mark.filterwarnings("ignore::jit_kernels.FallbackWarning")
def test_offloading(pair, offload, patch_first):
    patch = wb.patch(pair.model) if patch_first else None
    if offload == "sequential":
        cpu_offload(pair.model, pair.device)
    else:
        apply_group_offloading(pair.model, pair.device, offload_type=offload, num_blocks_per_group=1)
    patch = patch or wb.patch(pair.model)
    # The first two bring a norm's weight in by a hook of its own.
    pair.assert_same(pair.all_calls if offload == "block_level" else ANY)
    assert offload == "block_level" or "rms_rope" not in pair.calls
    patch.undo()
    pair.assert_same({})


@pytest.mark.parametrize("pair", ["flux", "qwen", "wan"], indirect=True)
def test_the_first_block_cache_knows_the_blocks(pair):
    wb.patch(pair.model)
    pair.model.enable_cache(FirstBlockCacheConfig(threshold=0.0))
    with pair.model.cache_context("cond"):
        pair.assert_same()


@pytest.mark.parametrize("name", ["flux", "qwen", "flux2", "z_image", "krea2", "wan"])
@pytest.mark.slow
def test_blocks_compile_to_one_graph(name, device):
    pair = ModelPair(name, device)
    wb.patch(pair.model)
    torch.compiler.reset()
    pair.model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    pair.assert_same_gradients()


def test_a_unet_shares_qwens_attention_class_and_is_left_out():
    unet = UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        norm_num_groups=2,
        cross_attention_dim=8,
    )
    patch = wb.patch(unet)
    assert (patch.replaced, patch.left_alone) == ((), {})


@only_flux
def test_a_release_without_these_models_is_left_alone_with_a_warning(pair, monkeypatch):
    for name in ("workbench.patches.diffusers", "workbench.patches.diffusers.qwen"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(wb.patches, "diffusers", wb.patches.diffusers)  # for it to be restored
    qwen, _ = tiny_models.example("qwen")
    monkeypatch.delattr("diffusers.models.transformers.transformer_qwenimage.QwenImageTransformerBlock")
    with pytest.warns(UserWarning, match="leaves .*transformer_qwenimage alone .* tested with diffusers 0.39 to"):
        assert [name for name in wb.patch(qwen).replaced if not name.endswith("mlp.net.0")] == ["norm_out"]
    with warnings.catch_warnings(action="error"):
        wb.patch(pair.model)
    pair.assert_same()


class PeakBytes(TorchDispatchMode):
    """The most memory that the results of ops hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.live.update(each.untyped_storage() for each in tree_leaves(results) if torch.is_tensor(each))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return results


@pytest.mark.parametrize("name", ["sd3", "sd3 with dual attention", "z_image omni", "krea2"])
def test_a_block_peaks_no_higher_than_the_stock_one(name):
    with torch.device("meta"):
        image, text, time = (torch.empty(1, *shape, 256, dtype=torch.bfloat16) for shape in ([4096], [333], []))
        if name == "z_image omni":
            block = transformer_z_image.ZImageTransformerBlock(0, 256, 2, 2, 1e-5, True)
            inputs = image, None, torch.empty(1, 4096, 64, dtype=torch.complex64), None, image[..., 0], time, time
        elif name == "krea2":
            block = transformer_krea2.Krea2TransformerBlock(256, 688, 16, 4, 1e-5)
            inputs = image, time[:, None].repeat(1, 1, 6), torch.empty(2, 4096, 16).unbind()
        else:
            block = JointTransformerBlock(256, 2, 128, qk_norm="rms_norm", use_dual_attention=name != "sd3")
            inputs = image, text, time

    def peak():
        with torch.no_grad(), meta_as_gpu(), PeakBytes() as memory:
            block(*inputs)
        return memory.peak

    block.bfloat16()
    stock = peak()
    assert wb.patch(block).replaced
    assert peak() <= stock


def test_float8_weights(pair):
    wb.patch(pair.model)
    pair.apply_to_both(lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    pair.assert_same()


@pytest.mark.filterwarnings("ignore::jit_kernels.FallbackWarning")
def test_a_hook_on_any_layer_still_runs(pair):
    wb.patch(pair.model)
    names = {
        re.sub(r"\.\d+\.", ".0.", name, count=1)
        for name, layer in pair.model.named_modules()
        if not list(layer.children())
    }
    for name in sorted(names & dict(pair.model.named_modules()).keys()):
        if not isinstance(pair.model.get_submodule(name), torch.nn.Linear):  # those are always called
            ran = Counter()
            for model in (pair.stock, pair.model):
                with (
                    model.get_submodule(name).register_forward_hook(lambda *_, m=model, c=ran: c.update([m])),
                    torch.no_grad(),
                ):
                    pair.run(model)
            assert ran[pair.model] == ran[pair.stock], name


@pytest.mark.slow
def test_a_new_release_is_checked_block_by_block(monkeypatch):
    def with_the_halves_swapped(self, x):
        return self.gate_fn(x.chunk(2, -1)[1]) * x.chunk(2, -1)[0]

    monkeypatch.setattr(transformer_flux2.Flux2SwiGLU, "forward", with_the_halves_swapped)
    monkeypatch.setattr(transformer_z_image.FeedForward, "_forward_silu_gating", lambda _, a, b: b * a * a.sigmoid())
    result = CliRunner().invoke(main, ["doctor", "--patches"])
    assert result.exit_code == 1
    assert result.stderr == "Failed: flux2.Flux2SwiGLU, flux2.Flux2ParallelSelfAttention\n"
    assert re.findall(r"(\S+) +[0-9a-f]{12} +agrees, and is new", result.stdout) == ["z_image.FeedForward"]
    assert result.stdout.count("agrees") == sum(not swap.takes_budget for swap in SWAPS) - 2


@pytest.mark.parametrize("pair", ["qwen"], indirect=True)
@pytest.mark.filterwarnings("ignore::jit_kernels.FallbackWarning")
def test_qwens_modulation_may_be_wrapped_after_the_patch(pair):
    def wrap(model):
        block, modulate = model.transformer_blocks[0], model.transformer_blocks[0]._modulate
        block._modulate = lambda *arguments: [2 * part for part in modulate(*arguments)]

    wb.patch(pair.model)
    pair.apply_to_both(wrap)
    pair.assert_same({"adaln": 5, "rms_rope": 4})
