import copy
import pickle
import sys
from collections import Counter

import pytest
import torch
from accelerate import cpu_offload
from diffusers import FirstBlockCacheConfig, FluxTransformer2DModel, QwenImageTransformer2DModel, UNet2DConditionModel
from diffusers.hooks import apply_group_offloading
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from peft import LoraConfig

import jit_kernels as jk
import workbench as wb
from workbench.patches.diffusers import fused

SIZE = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}


def flux():
    model = FluxTransformer2DModel(in_channels=4, num_layers=2, num_single_layers=2, pooled_projection_dim=8, **SIZE)
    return model, {
        "hidden_states": torch.randn(2, 6, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(6, 3) * 9,
        "txt_ids": torch.rand(5, 3) * 9,
    }


def qwen(edit=False):
    model = QwenImageTransformer2DModel(in_channels=4, out_channels=1, num_layers=2, zero_cond_t=edit, **SIZE)
    return model, {
        "hidden_states": torch.randn(2, 10 if edit else 6, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "encoder_hidden_states_mask": torch.arange(5) < torch.tensor([[5], [3]]),
        "timestep": torch.rand(2),
        "img_shapes": [[(1, 2, 3), (1, 2, 2)][: 1 + edit]] * 2,
    }


MODELS = {"flux": flux, "qwen": qwen, "qwen edit": lambda: qwen(edit=True)}
CALLS = {"flux": {"adaln": 11, "rms_rope": 6}, "qwen": {"adaln": 9, "rms_rope": 4}}
only_flux = pytest.mark.parametrize("rig", ["flux"], indirect=True)


class Rig:
    def __init__(self, name, device):
        torch.manual_seed(0)
        self.stock, inputs = MODELS[name]()
        for weight in self.stock.parameters():
            if weight.ndim == 1:  # norm weights start as ones, which would hide a mix-up
                torch.nn.init.normal_(weight, std=0.7)
        self.model = copy.deepcopy(self.stock.to(device))
        self.inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
        self.device, self.all_calls, self.calls = device, CALLS[name.split()[0]], Counter()

    def both(self, change):
        for model in (self.stock, self.model):
            torch.manual_seed(1)
            change(model)

    def run(self, model, dtype=torch.float32):
        cast = ("hidden_states", "encoder_hidden_states", "pooled_projections")
        return model(**{key: value.to(dtype) if key in cast else value for key, value in self.inputs.items()}).sample

    def assert_same(self, calls=None, model=None):
        self.calls.clear()
        with torch.no_grad():
            torch.testing.assert_close(self.run(model or self.model), self.run(self.stock), rtol=1e-4, atol=1e-5)
        assert self.calls == (self.all_calls if calls is None else calls)

    def assert_same_gradients(self):
        self.both(lambda model: self.run(model).sin().sum().backward())
        ours, theirs = (
            {n: 0 * p.data if p.grad is None else p.grad for n, p in model.named_parameters()}
            for model in (self.model, self.stock)
        )
        assert any(gradient.any() for gradient in theirs.values())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.fixture(params=MODELS)
def rig(request, device, monkeypatch):
    rig = Rig(request.param, device)
    for name in ("adaln", "rms_rope"):
        monkeypatch.setattr(fused, name, lambda *args, name=name: rig.calls.update([name]) or getattr(jk, name)(*args))
    return rig


def test_every_norm_is_fused_until_the_patch_is_undone(rig):
    patch = wb.patch(rig.model)
    assert patch.left_alone == {}
    rig.assert_same()
    rig.assert_same(model=pickle.loads(pickle.dumps(rig.model)))
    assert list(rig.model.state_dict()) == list(rig.stock.state_dict())
    patch.undo()
    rig.assert_same({})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients(rig, checkpointing):
    wb.patch(rig.model)
    if checkpointing:
        rig.model.enable_gradient_checkpointing()
    rig.assert_same_gradients()


def test_the_real_kernels_train_it(rig, lacking):
    rig.both(lambda model: model.cpu())
    rig.inputs = {key: value.cpu() if torch.is_tensor(value) else value for key, value in rig.inputs.items()}
    wb.patch(rig.model)
    try:
        with jk.use("emulate"):
            rig.assert_same_gradients()
    except jk.BackendError as error:
        lacking(f"the emulator: {error}")


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_it_is_as_close_to_float32_as_the_stock_model(rig, autocast):
    expected, dtype = rig.run(rig.stock), torch.float32 if autocast else torch.bfloat16
    wb.patch(rig.model)
    with torch.autocast(rig.device.type, torch.bfloat16, enabled=autocast):
        ours, theirs = (rig.run(model.to(dtype), dtype) for model in (rig.model, rig.stock))
    assert ours.dtype == theirs.dtype
    assert (ours - expected).norm() < 1.2 * (theirs - expected).norm()  # most of either is the matrix products'


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_trains(rig, patch_first):
    targets = ["to_q", "to_k", "add_q_proj", "to_out.0", "norm1.linear", "img_mod.1"]
    if patch_first:
        wb.patch(rig.model)
    rig.both(lambda model: model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False)))
    if not patch_first:
        wb.patch(rig.model)
    rig.assert_same()
    rig.assert_same_gradients()


@only_flux
@pytest.mark.parametrize("patch_first", [False, True])
def test_fused_qkv_projections(rig, patch_first):
    steps = [lambda: wb.patch(rig.model), lambda: rig.both(lambda model: model.fuse_qkv_projections())]
    for step in steps if patch_first else steps[::-1]:
        step()
    rig.assert_same()
    rig.assert_same_gradients()
    assert rig.model.transformer_blocks[0].attn.to_qkv.weight.grad.any()


def test_the_chosen_attention_back_end_is_used(rig, monkeypatch):
    chosen, dispatch = [], fused.dispatch_attention_fn
    monkeypatch.setattr(
        fused, "dispatch_attention_fn", lambda *a, **k: chosen.append(k["backend"]) or dispatch(*a, **k)
    )
    wb.patch(rig.model)
    rig.model.set_attention_backend("_native_math")
    try:
        rig.assert_same()
    finally:
        rig.model.set_attention_backend("native")  # it is also the process's default
    assert set(chosen) == {"_native_math"}


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_custom_processor_stays_and_is_named(rig, patch_first):
    class Doubled(type(rig.model.transformer_blocks[0].attn.processor)):
        def __call__(self, attn, hidden_states, *args, image_rotary_emb=None, **kwargs):
            turns = {} if args else {"image_rotary_emb": image_rotary_emb}
            return super().__call__(attn, 2 * hidden_states, *args, **turns, **kwargs)

    if patch_first:
        wb.patch(rig.model)
    rig.both(lambda model: model.transformer_blocks[0].attn.set_processor(Doubled()))
    rig.assert_same(rig.all_calls | {"rms_rope": rig.all_calls["rms_rope"] - 2} if patch_first else {})
    patch = wb.patch(rig.model)
    assert patch.left_alone == {"transformer_blocks.0.attn": "it keeps its custom attention processor, Doubled"}
    rig.assert_same(rig.all_calls | {"rms_rope": rig.all_calls["rms_rope"] - 2})
    patch.undo()
    assert list(map(type, rig.model.modules())) == list(map(type, rig.stock.modules()))


@only_flux
def test_an_ip_adapters_third_result_is_added(rig):
    def adapt(model):
        model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 8, device=rig.device))

    rig.both(adapt)
    wb.patch(rig.model)
    rig.inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 4, 8, device=rig.device)]}
    rig.assert_same({"adaln": 11})


@only_flux
def test_a_processor_that_was_changed_in_the_library_is_noticed(rig, monkeypatch):
    monkeypatch.setattr(FluxAttnProcessor, "__call__", lambda *_: None)
    assert "unknown or modified" in wb.patch(rig.model).left_alone["transformer_blocks.0.attn"]


@only_flux
def test_a_hook_on_a_fused_layer_still_runs(rig):
    wb.patch(rig.model)
    for layer in ("attn.norm_k", "norm2", "norm1.norm"):
        rig.both(
            lambda m, layer=layer: (
                m.transformer_blocks[0].get_submodule(layer).register_forward_hook(lambda *io: 2 * io[2])
            )
        )
    rig.assert_same({"adaln": 8, "rms_rope": 4})
    assert "norm_k has a hook" in wb.patch(rig.model).left_alone["transformer_blocks.0.attn"]


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("offload", ["sequential", "leaf_level", "block_level"])
def test_offloading(rig, offload, patch_first):
    patch = wb.patch(rig.model) if patch_first else None
    if offload == "sequential":
        cpu_offload(rig.model, rig.device)
    else:
        apply_group_offloading(rig.model, rig.device, offload_type=offload, num_blocks_per_group=1)
    patch = patch or wb.patch(rig.model)
    # The first two bring a norm's weight in by a hook of its own.
    rig.assert_same(rig.all_calls if offload == "block_level" else {"adaln": rig.all_calls["adaln"]})
    patch.undo()
    rig.assert_same({})


@pytest.mark.parametrize("rig", ["flux", "qwen"], indirect=True)
def test_the_first_block_cache_knows_the_blocks(rig):
    wb.patch(rig.model)
    rig.model.enable_cache(FirstBlockCacheConfig(threshold=0.0))
    with rig.model.cache_context("cond"):
        rig.assert_same()


@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_blocks_compile_to_one_graph(name, device):
    rig = Rig(name, device)
    wb.patch(rig.model)
    torch.compiler.reset()
    rig.model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    rig.assert_same_gradients()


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
def test_a_release_without_these_models_is_left_alone_with_a_warning(rig, monkeypatch):
    monkeypatch.delitem(sys.modules, "workbench.patches.diffusers")
    monkeypatch.setitem(sys.modules, "diffusers.hooks._helpers", None)
    with pytest.warns(UserWarning, match="leaves this release of diffusers alone"):
        assert wb.patch(rig.model).replaced == ()


@pytest.mark.parametrize("rig", ["qwen"], indirect=True)
def test_qwens_modulation_may_be_wrapped_after_the_patch(rig):
    def wrap(model):
        block, modulate = model.transformer_blocks[0], model.transformer_blocks[0]._modulate
        block._modulate = lambda *arguments: [2 * part for part in modulate(*arguments)]

    wb.patch(rig.model)
    rig.both(wrap)
    rig.assert_same({"adaln": 5, "rms_rope": 4})
