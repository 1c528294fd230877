"""`wb.memory.fit` on the models of diffusers and transformers, and on what users change in them afterwards."""

from contextlib import ExitStack

import pytest
import torch
import transformers
from diffusers.models.attention_dispatch import attention_backend
from peft import LoraConfig
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import jit_kernels as jk
import workbench as wb
from workbench.patches.diffusers import tiny_models

from .test_fit import MIB, assert_streams_exactly, nbytes, streamed

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error::jit_kernels.FallbackWarning")]


@pytest.mark.parametrize("name", tiny_models.EXAMPLES)
@pytest.mark.parametrize("change", ["none", "patch", "lora", "fp8"])
def test_diffusion_transformers_with_changes_made_after_fitting(fit, name, change):
    def changed(model):
        torch.manual_seed(1)
        if change == "patch":
            wb.patch(model)
        elif change == "lora":
            model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        elif change == "fp8":
            model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        return model

    (model, inputs), (twin, _) = tiny_models.example(name), tiny_models.example(name)
    expected, roomy = tiny_models.run(changed(twin), inputs), fit(twin, "1GiB")
    tiny_models.run(twin, inputs)
    (plan,) = (member.plan for member in roomy._members.values())
    fit(model, (plan.min_bytes + plan.working_bytes + plan.layout(2**30).card_bytes) // 2)
    assert_streams_exactly(changed(model), lambda: tiny_models.run(model, inputs), expected)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_language_models_generate(fit, kind, dry_runs):
    torch.manual_seed(0)
    if kind == "llama":
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 6}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes)
        )
    else:
        config = transformers.T5Config(
            vocab_size=99, d_model=64, d_kv=8, d_ff=128, num_layers=3, decoder_start_token_id=0
        )
        model = transformers.T5ForConditionalGeneration(config)
    ids = torch.randint(3, 99, (1, 20))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    run = lambda: torch.stack(model.eval().generate(ids, **options).logits)  # noqa: E731
    expected, fitted = run(), fit(model, nbytes(model.parameters()) // 2)
    assert torch.equal(run(), expected)
    assert streamed(model)
    fitted.undo(), dry_runs.clear(), fit(model, "1GiB")
    options["max_new_tokens"] = 12
    run()
    assert len(dry_runs) <= 7  # and not one for each token


@pytest.mark.parametrize("is_global", [False, True])
def test_it_plans_again_when_a_hook_no_longer_keeps_a_patched_module_from_fusing(fit, dry_runs, is_global):
    model, inputs = tiny_models.example("wan")
    wb.patch(model)
    fit(model, 64 * MIB)
    layer = model.blocks[0].ffn.net[0].proj
    register = nn.modules.module.register_module_forward_hook if is_global else layer.register_forward_hook
    with register(lambda *_: None):
        tiny_models.run(model, inputs)
    hooked = len(dry_runs)
    tiny_models.run(model, inputs)
    assert len(dry_runs) > hooked


@pytest.mark.parametrize("how", ["on the model", "for a while", "in torch"])
def test_the_budget_holds_after_attention_is_set_to_a_hungrier_back_end(fit, how):
    model, inputs = tiny_models.example("flux")
    inputs |= {"hidden_states": torch.randn(2, 1024, 4), "img_ids": torch.rand(1024, 3)}
    fit(model, 12 * MIB)
    tiny_models.run(model, inputs)
    with ExitStack() as stack:
        if how == "on the model":
            for block in (*model.transformer_blocks, *model.single_transformer_blocks):
                block.attn.set_attention_backend("_native_math")
        else:
            stack.enter_context(
                sdpa_kernel(SDPBackend.MATH) if how == "in torch" else attention_backend("_native_math")
            )
        with pytest.warns(jk.FallbackWarning, match="chunks"):
            tiny_models.run(model, inputs)
        assert wb.memory.profile(tiny_models.run, model, inputs).allocated <= 12 * MIB
