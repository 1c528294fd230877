"""`workbench plan pipeline`, the Python that it prints, and the steps that the fit notebook plots."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from workbench.cli import main
from workbench.measure.tensors import tensor_leaves
from workbench.memory.cards import card_named, cards, vram_of
from workbench.memory.planning import configs
from workbench.memory.planning.pipeline import PipelinePlanner, card_for
from workbench.reports import panels
from workbench.studies.fit import plots, steps

from .test_fit_pipelines import GIB, flux, weight_bytes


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
    assert found["step_seconds"] == pytest.approx(found["streamed_bytes"] / (0.75 * 63e9), rel=0.05)


@pytest.mark.slow
def test_a_step_of_many_small_ops_is_as_slow_as_the_host():
    (step,) = steps.predicted_steps("sdxl", 512, "h100", ["24GiB"])
    assert step.seconds == pytest.approx(0.063, rel=0.15)  # recorded on an H100, whose kernels took 0.017 s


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
