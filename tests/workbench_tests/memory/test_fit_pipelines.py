"""`fit` on whole pipelines."""

import diffusers
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import jit_kernels as jk
import workbench as wb
from workbench.errors import InputError
from workbench.memory import pinning
from workbench.memory.fitting.placement import Placement

from ..patches import test_video_pipelines as video
from ..patches.test_diffusers_vaes import generate, sdxl
from ..vae.tiny_vaes import build

KIB, MIB, GIB = 2**10, 2**20, 2**30


def flux():
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=8)
    clip_sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    clip = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=4, bos_token_id=0, eos_token_id=0, **clip_sizes)
    )
    t5_sizes = {"d_model": 128, "d_kv": 16, "d_ff": 1024, "num_layers": 4, "num_heads": 1}
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=4, feed_forward_proj="gated-gelu", **t5_sizes))
    transformer = diffusers.FluxTransformer2DModel(1, 16, None, 4, 4, 32, 4, 128, 32, axes_dims_rope=(8, 12, 12))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, build("flux"), clip.eval(), tokenizer, t5.eval(), tokenizer, transformer)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def paint(pipe, side=32):
    options = {"num_inference_steps": 2, "max_sequence_length": 8, "generator": torch.Generator().manual_seed(1)}
    return pipe("a", height=side, width=side, output_type="pt", **options).images


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def test_a_pipeline_is_exact_and_its_models_together_stay_within_the_budget(monkeypatch):
    pipe, budget, most = flux(), 7 * MIB, []
    expected, fitted = paint(pipe), wb.memory.fit(pipe, budget, device="cpu")
    load = Placement.load

    def noting(self, layout):
        load(self, layout)
        most.append(sum(member.placement.card_bytes for member in fitted._members.values()))

    monkeypatch.setattr(Placement, "load", noting)
    assert min(map(weight_bytes, (pipe.transformer, pipe.text_encoder_2))) > 6 * MIB
    assert all(torch.equal(paint(pipe), expected) for _ in range(2))
    assert 5 * MIB < max(most) < budget
    assert len(most) <= 8  # each model moves weights once a run at most, and not at each step
    members = fitted._members
    assert (
        members["text_encoder_2"].layout.resident_bytes < MIB < 5 * MIB < members["transformer"].layout.resident_bytes
    )
    with pytest.raises(InputError, match="undo"):
        pipe.to("cpu")
    assert (type(pipe).__name__, pipe.device) == ("FluxPipeline", torch.device("cpu"))
    fitted.undo()
    assert (type(pipe), pinning.pinned_bytes()) == (diffusers.FluxPipeline, 0)
    assert torch.equal(paint(pipe), expected)


def test_a_patched_vae_reaches_another_pipeline_if_it_is_passed_by_name():
    wb.patch(pipe := flux())
    assert diffusers.FluxImg2ImgPipeline.from_pipe(pipe, vae=pipe.vae).vae is pipe.vae


@torch.no_grad()
def test_a_vae_is_planned_again_when_slicing_is_turned_off():
    vae, latents = build("flux"), torch.randn(8, 4, 32, 32)
    vae.enable_slicing()
    fitted = wb.memory.fit(vae, GIB, device="cpu")
    (member,), peaks = fitted._members.values(), []
    for _ in range(2):
        vae.decode(latents)
        peaks.append(member.plan.workload.allocated)
        vae.disable_slicing()
    fitted.undo()
    assert peaks[1] > 3 * peaks[0]


def test_a_fitted_pipeline_saves_whole(tmp_path):
    expected, fitted = paint(pipe := flux()), wb.memory.fit(pipe, 7 * MIB, device="cpu")
    paint(pipe), pipe.save_pretrained(tmp_path), fitted.undo()
    assert torch.equal(paint(diffusers.DiffusionPipeline.from_pretrained(tmp_path)), expected)


def test_a_unets_pipeline_is_exact():
    pipe = sdxl()
    expected, fitted = generate(pipe, "cpu"), wb.memory.fit(pipe, "64MiB", device="cpu")
    assert torch.equal(generate(pipe, "cpu"), expected)
    fitted.undo()


@torch.no_grad()
@pytest.mark.parametrize("patched", [False, True])
def test_a_decode_that_does_not_fit_runs_in_strips(patched):
    vae, latents = build("flux"), torch.randn(1, 4, 48, 48)
    stock_peak, expected = wb.memory.profile(vae.decode, latents).allocated, vae.decode(latents).sample
    patched and wb.patch(vae)
    cls, fitted = type(vae), wb.memory.fit(vae, stock_peak * 6 // 10 + weight_bytes(vae), device="cpu")
    with pytest.warns(jk.FallbackWarning, match="by wb.vae") if not patched else torch.no_grad():
        torch.testing.assert_close(vae.decode(latents).sample, expected, atol=1e-4, rtol=1e-4)
    assert "by wb.vae" in str(fitted)
    assert (type(vae), "_workbench_budget" in vars(vae)) == (cls, False)
    fitted.undo()


@pytest.mark.parametrize("name", video.PIPELINES)
def test_video_pipelines_are_exact(name):
    pipe = video.PIPELINES[name][0]()
    expected, fitted = video.generate(pipe, "cpu"), wb.memory.fit(pipe, "256MiB", device="cpu")
    assert torch.equal(video.generate(pipe, "cpu"), expected)
    assert all(member.plan.workload.calls for member in fitted._members.values())
    fitted.undo()


@pytest.mark.filterwarnings("error::jit_kernels.FallbackWarning")
def test_a_cache_of_residuals_skips_the_same_blocks():
    pipes = flux(), flux()
    for pipe in pipes:
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    fitted = wb.memory.fit(pipes[0], 7 * MIB, device="cpu")
    assert torch.equal(*map(paint, pipes))
    fitted.undo()


@torch.no_grad()
def test_the_least_budget_that_a_vaes_refusal_names_is_enough():
    vae, z = build("flux"), torch.randn(1, 4, 48, 48)
    wb.patch(vae)
    fitted = wb.memory.fit(vae, 2 * MIB, device="cpu")
    with pytest.raises(ValueError, match="needs a budget of") as refusal:
        vae.decode(z)
    fitted.undo()
    wb.memory.fit(vae, str(refusal.value).split("budget of ")[1].split(",")[0], device="cpu")
    assert vae.decode(return_dict=False, z=z)[0].isfinite().all()
