"""Whole pipelines: `fit`, and `workbench plan pipeline` with the Python that it prints."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from tokenizers import Tokenizer, models

import jit_kernels as jk
import workbench as wb
from workbench.cli import main
from workbench.errors import InputError
from workbench.measure.tensors import tensor_leaves
from workbench.memory import pinning
from workbench.memory.cards import card_named, cards, vram_of
from workbench.memory.fitting.placement import Placement
from workbench.memory.planning import configs
from workbench.memory.planning.pipeline import PipelinePlanner, card_for
from workbench.reports import panels
from workbench.studies.fit import plots, steps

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


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    flux().save_pretrained(folder := tmp_path_factory.mktemp("it's a pipeline"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """Configuration files alone."""
    return shutil.copytree(saved, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))


def plan(model, *options, size="64", card="8GiB"):
    return CliRunner().invoke(
        main, ["plan", "pipeline", "--model", str(model), "--size", size, "--card", card, *options]
    )


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_the_printed_python_runs_with_the_weights_that_were_planned(saved, weights, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    found = PipelinePlanner(str(saved), weights, weights).plan(card_for("8GiB"), 32, 32, search=False)
    exec(found.python.replace("height=32", "height=32, num_inference_steps=1, max_sequence_length=8"), names := {})
    assert Image.open("image.png").size == (32, 32)
    assert {stage.name: stage.weight_bytes for stage in found.stages} == {
        stage.name: weight_bytes(getattr(names["pipe"], stage.name)) for stage in found.stages
    }


@pytest.mark.parametrize(("name", "fps"), [("wan", 16), ("wan-2.2", 24)])
def test_the_printed_python_saves_a_video_and_asks_for_the_encoder_first(name, fps):
    lines = PipelinePlanner(name)._python(card_for("12GiB"), 832, 480, 81).splitlines()
    assert lines[1].startswith("import imageio, imageio_ffmpeg")
    assert lines[-1] == f'diffusers.utils.export_to_video(result.frames[0], "video.mp4", fps={fps})'


@pytest.mark.slow
def test_a_card_known_by_its_size_gets_no_time_and_windows_budget_counts(folder):
    by_size, by_name = (
        json.loads(plan(folder, "--json", "--budget", "6GiB", card=card).stdout) for card in ("12GiB", "RTX 4070")
    )
    assert (by_size["fits"], by_size["step_seconds"], by_size["budget"]) == (True, None, 5 * GIB)
    assert by_name["step_seconds"] > 0
    assert by_name["resident_bytes"] == weight_bytes(flux().transformer) // 2


def test_a_hub_name_fetches_configuration_files_only(folder, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file: asked.append(file) or folder / file)
    assert set(configs.load_pipeline("someone/model").models) == {
        "text_encoder",
        "text_encoder_2",
        "transformer",
        "vae",
    }
    assert {file.rpartition("/")[2] for file in asked} == {"model_index.json", "config.json"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_read_the_same(folder, encoding):
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert (
        weight_bytes(configs.load_pipeline(str(folder)).models["transformer"]) == weight_bytes(flux().transformer) // 2
    )


def test_what_is_not_priced_is_named(folder):
    edit(folder / "model_index.json", transformer=["diffusers", "PixArtTransformer2DModel"], checker=["os", "system"])
    (folder / "transformer" / "config.json").write_text('{"num_layers": 1, "sample_size": 8}')
    found = json.loads(plan(folder, "--json", card="h100").stdout)
    assert (found["fits"], found["step_seconds"], found["streamed_bytes"]) == (None, None, None)
    assert "checker, since os.system is no model" in found["unpriced"][0]
    assert "does not know PixArtTransformer2DModel" in found["unpriced"][1]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "model_index.json").unlink(), "folder of a whole diffusers pipeline"),
        (lambda folder: (folder / "model_index.json").write_text('{"vae": ['), "model_index.json: Expecting value"),
        (lambda folder: (folder / "model_index.json").write_text("[]"), "not a JSON object"),
        (lambda folder: (folder / "model_index.json").write_text("{}"), "has no transformer or unet"),
        (lambda folder: (folder / "vae" / "config.json").unlink(), "config.json: No such file"),
        (lambda folder: edit(folder / "transformer" / "config.json", num_layers="many"), "cannot build transformer"),
        (lambda folder: edit(folder / "transformer" / "config.json", num_layers=10**9), "more than 500 modules"),
    ],
)
def test_a_damaged_folder_gets_one_message(folder, damage, words, monkeypatch):
    monkeypatch.setattr(configs, "MAX_MODULES", 500)
    damage(folder)
    assert ((result := plan(folder)).exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model", "flx"], "one of flux, flux2"),
        (["--card", "4075"], "under a MiB"),
        (["--card", "rtx4075"], "or one of"),
        (["--budget", "20"], "budget is '20', which is under a MiB"),
        (["--size", "0"], "from 1 to 8192"),
        (["--frames", "9"], "frames"),
        (["--weights", "int3"], "bf16, fp8, 4bit"),
    ],
)
def test_a_bad_option_gets_one_message(folder, options, words):
    assert ((result := plan(folder, *options)).exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("RTX 4070", "rtx4070"),
        ("4070 Ti Super", "rtx4070tisuper"),
        ("NVIDIA GeForce RTX 3060", "rtx3060"),
        ("RTX 4060 Ti 16GB", "rtx4060ti-16gb"),
        ("RTX 4060 Ti", None),  # two cards have this name
        ("Radeon RX 7900 XTX", "rx7900xtx"),
        ("NVIDIA H100 80GB HBM3", "h100"),  # the data sheet's row matches it too
        ("12GiB", None),
    ],
)
def test_cards_are_found_as_people_name_them(typed, key):
    assert card_named(typed) == key


def test_every_card_is_found_by_its_full_name_and_says_where_its_figures_are_from():
    assert vram_of("rtx3060") == 12 * GIB
    assert [card_named(card["device"]) for card in cards().values()] == list(cards())
    assert all(card["source"].startswith(("published", "recorded")) for card in cards().values())


@pytest.fixture(scope="module")
def real_flux():
    return PipelinePlanner("flux")


@pytest.mark.slow
def test_flux_streams_what_does_not_fit_and_is_as_slow_as_the_link(real_flux):
    found = real_flux.plan(card_for("h100", "13GiB"), 1024, 1024, search=False).to_dict()
    assert found["resident_bytes"] + found["streamed_bytes"] == 2 * 11_901_408_320  # its published parameters
    assert 10 * GIB < found["resident_bytes"] < 11.5 * GIB
    assert found["step_seconds"] == pytest.approx(found["streamed_bytes"] / 40.6e9, rel=0.05)


@pytest.mark.slow
def test_the_largest_size_fits_and_a_much_larger_one_does_not(real_flux):
    side, _ = real_flux.plan(card := card_for("4GiB"), 1024, 1024).largest_size
    assert real_flux.plan(card, side, side, search=False).fits
    too_large = real_flux.plan(card, side + 512, side + 512, search=False)
    assert too_large.fits is False
    assert "needs a budget of" in str(too_large)
    assert "wb.memory.fit" not in str(too_large)


@pytest.mark.slow
@pytest.mark.parametrize("name", configs.presets())
def test_every_stage_of_every_preset_is_priced(name):
    found = PipelinePlanner(name).plan(card_for("rtx3060"), 256, 256, None if "wan" not in name else 5, search=False)
    assert [stage.fits for stage in found.stages] == [True] * len(found.stages), found.unpriced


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


@pytest.mark.parametrize("name", ["qwen-image", "z-image"])
@pytest.mark.slow
@torch.no_grad()
def test_the_notebooks_copy_with_random_weights_holds_no_meta_tensor(name):
    planner = PipelinePlanner(name)
    model = planner.models["transformer"]
    for blocks in (child for child in model.children() if isinstance(child, torch.nn.ModuleList)):
        del blocks[:]
    result = steps.with_random_weights(model)(**steps.random_inputs(planner.arguments("transformer", 64, 64, 1)))
    assert not tensor_leaves(result)[0].is_meta


def test_measured_steps_can_be_captioned_and_plotted():
    step = steps.StepTime(2**30, 0.25, 2**29, "a card")
    measured = panels("fit", "measured", [step], steps.StepTime)
    assert measured["measured here, on a card"] == [step]
    assert plots.time_against_budget("FLUX", [step], measured)
