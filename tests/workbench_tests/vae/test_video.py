import copy
import weakref
from functools import partial

import diffusers
import pytest
import torch
from diffusers.models.normalization import RMSNorm

import jit_kernels as jk
import workbench as wb
from workbench.errors import InputError
from workbench.measure.timers import timer_for
from workbench.vae import api, planning, streams, strips
from workbench.vae.steps import with_time_kernel

from .tiny_vaes import LTX_CONFIG, VIDEO_BUILDERS, build, min_budget, random_input, run_ours, run_stock

DIRECTIONS = [*((name, False) for name in VIDEO_BUILDERS), ("wan 2.1", True), ("wan 2.2", True)]
every_direction = pytest.mark.parametrize(("name", "encode"), DIRECTIONS)


@pytest.fixture
def float64_norms(monkeypatch):
    """LTX-Video's norm sums its squares in float32 whatever the dtype, in an order that depends on the layout."""
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: torch.rms_norm(x, x.shape[-1:], None, self.eps))


def case(name, encode, dtype=torch.float64, device="cpu", *, frames=4, height=7, batch=1):
    """Our call, the stock one and their input. Sizes are the latents'."""
    vae = build(name, dtype, device)
    scale = vae.spatial_compression_ratio if encode else 1
    x = random_input(
        vae, height * scale, 2 * scale, encode=encode, frames=4 * frames - 3 if encode else frames, batch=batch
    )
    options = {"timestep": torch.rand(batch).to(x) / 10} if "timestep" in name else {}
    return partial(run_ours, encode=encode, **options), partial(run_stock, encode=encode, **options), vae, x


@every_direction
@pytest.mark.usefixtures("float64_norms")
@pytest.mark.slow
def test_exact_and_within_every_budget(device, name, encode, plans):
    ours, stock, vae, x = case(name, encode, device=device, height=10)
    expected, minimum = stock(vae, x), min_budget(ours, vae, x)
    for budget in (minimum, 2 * minimum, 100 * minimum):
        run = partial(ours, vae, x, budget=budget)
        torch.testing.assert_close(run(), expected, rtol=0, atol=1e-9)
        assert timer_for(device).peak_bytes(lambda run=run: run) <= budget
    assert max(pass_.strip_count for pass_ in plans[0].passes) > 1 == plans[0].chunk_frames < plans[-1].chunk_frames


@every_direction
@pytest.mark.parametrize(
    ("chunk_frames", "segment_frames", "stores"), [(1, 1, True), (2, 3, False), (3, 5, True), (4, 99, False)]
)
@pytest.mark.usefixtures("float64_norms")
def test_exact_in_any_chunks_and_segments(name, encode, chunk_frames, segment_frames, stores, monkeypatch):
    def fastest(planner, budget):
        stops, shapes = planning._video_stops(planner.job) * stores, planner.job.shapes
        rows = {stop: shapes[stop].height // 2 + 1 for stop in (*stops, len(shapes) - 1)}
        return planning.Tiling(rows, frozenset(stops), chunk_frames, segment_frames)

    monkeypatch.setattr(api, "plan_for", planning.plan_for.__wrapped__)
    monkeypatch.setattr(planning._Planner, "fastest", fastest)
    monkeypatch.setattr(planning._Planner, "with_taller_strips", lambda planner, tiling, budget: tiling)
    ours, stock, vae, x = case(name, encode, frames=5 if encode else 3, height=3)
    torch.testing.assert_close(ours(vae, x), stock(vae, x), rtol=0, atol=1e-9)


@every_direction
@pytest.mark.parametrize(("batch", "frames"), [(2, 1), (2, 2), (0, 2)])
def test_any_batch_and_length_equals_the_stock_code_as_it_is(name, encode, batch, frames):
    ours, stock, vae, x = case(name, encode, frames=frames, height=2, batch=max(batch, 1))
    torch.testing.assert_close(ours(vae, x[:batch]), stock(vae, x)[:batch], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["wan", "qwen", "wan 2.2"])
@pytest.mark.parametrize("frames", [3, 8])
def test_an_encode_drops_the_frames_that_the_stock_one_does(name, frames):
    vae = build(name, torch.float64)
    x = random_input(vae, 16, 16, encode=True, frames=frames)
    torch.testing.assert_close(run_ours(vae, x, True), run_stock(vae, x, True), rtol=0, atol=1e-9)


@every_direction
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.slow
def test_the_emulated_kernels_give_the_stock_result(name, encode, stacked, lacking, monkeypatch):
    if stacked:  # as on cuDNN's tensor cores
        monkeypatch.setattr(api, "_uses_tensor_cores", lambda *_: True)
        monkeypatch.setattr(planning, "_is_faster_stacked", lambda step: getattr(step, "kernel_size", 1) == 3)
    ours, stock, vae, x = case(name, encode, torch.float32, frames=3, height=3)
    try:
        with jk.use("emulate"):
            found = ours(vae, x, budget=int(1.3 * min_budget(ours, vae, x)))
    except jk.BackendError as error:
        lacking(f"the emulator: {error}")
    torch.testing.assert_close(found, stock(vae, x), rtol=0, atol=1e-4)


@every_direction
def test_in_bfloat16_it_is_as_close_to_float32_as_the_stock_code(device, name, encode):
    ours, stock, vae, x = case(name, encode, torch.bfloat16, device, frames=3, height=4)
    expected = stock(copy.deepcopy(vae).float(), x.float())
    assert (ours(vae, x) - expected).norm() <= 10 ** (0.5 / 20) * (stock(vae, x) - expected).norm()


@every_direction
def test_above_the_result_a_longer_clip_needs_no_more(name, encode):
    def above_result(frames):
        ours, _, vae, x = case(name, encode, torch.float32, frames=frames, height=32)
        network = api._network(vae, encode=encode)
        result = network.result_shape(network.first_shape(*x.shape[2:]))
        return min_budget(ours, vae, x) - (3 if encode else 1) * 4 * result.elements

    assert above_result(400) <= 1.05 * above_result(40)


@pytest.mark.gpu
@every_direction
def test_a_result_on_the_host_is_outside_the_budget(name, encode):
    ours, _, vae, x = case(name, encode, device="cuda", frames=9)
    to_host = partial(ours, output_device="cpu")
    budget = min_budget(to_host, vae, x)
    assert budget < min_budget(ours, vae, x)
    run = partial(to_host, vae, x.cpu(), budget=budget)
    torch.testing.assert_close(run(), ours(vae, x).cpu(), rtol=0, atol=1e-9)
    assert timer_for(x.device).peak_bytes(lambda: run) <= budget


def test_a_timestep_may_be_a_number_or_one_for_each_clip():
    _, _, vae, x = case("ltx with a timestep", False, frames=2, height=2, batch=2)
    first, second = (run_stock(vae, x, timestep=torch.full([2], t, dtype=x.dtype)) for t in (0.05, 0.5))
    assert (first - second).abs().max() > 0.01
    torch.testing.assert_close(run_ours(vae, x, timestep=0.05, output_device="cpu"), first, rtol=0, atol=1e-6)
    torch.testing.assert_close(
        run_ours(vae, x, timestep=[0.05, 0.5]), torch.stack([first[0], second[1]]), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("name", ["wan 2.1", "wan 2.2"])
@pytest.mark.parametrize("strip_rows", [3, 5, 8, 99])
def test_upsampling_by_a_transposed_convolution_is_exact_from_and_to_any_row(name, strip_rows, monkeypatch):
    def fastest(planner, budget):
        assert any(getattr(step, "transposed", False) for step in planner.job.steps)
        return planning.Tiling({len(planner.job.steps): strip_rows}, frozenset(), 2, 99)

    monkeypatch.setattr(api, "_uses_tensor_cores", lambda *_: True)
    monkeypatch.setattr(api, "plan_for", planning.plan_for.__wrapped__)
    monkeypatch.setattr(planning._Planner, "fastest", fastest)
    monkeypatch.setattr(planning._Planner, "with_taller_strips", lambda planner, tiling, budget: tiling)
    ours, stock, vae, x = case(name, False, frames=2, height=3)
    torch.testing.assert_close(ours(vae, x), stock(vae, x), rtol=0, atol=1e-9)


def test_stacking_frames_changes_only_convolutions_through_time():
    steps = api._network(build("wan 2.1"), encode=False).steps
    assert {step.time.size for step in steps if with_time_kernel(step, stacked=True) != step} == {3}


def noisy_ltx():
    return diffusers.AutoencoderKLLTXVideo(
        **LTX_CONFIG, decoder_block_out_channels=(8, 8), decoder_inject_noise=(True,) * 3
    )


def on_meta(cls):
    with torch.device("meta"):
        return cls()


@pytest.mark.parametrize(
    ("make", "shape", "options", "message"),
    [
        (noisy_ltx, (1, 4, 2, 2, 2), {}, r"mid_block.resnets.0, .* injects noise \(decoder_inject_noise\)"),
        (partial(on_meta, diffusers.AutoencoderKLCogVideoX), (1, 16, 2, 2, 2), {}, "is a AutoencoderKLCogVideoX"),
        (partial(on_meta, diffusers.AutoencoderKLHunyuanVideo), (1, 16, 2, 2, 2), {}, "is a AutoencoderKLHunyuanVideo"),
        ("ltx", (1, 3, 9, 8, 8), {"encode": True}, "only decodes with an AutoencoderKLLTXVideo. Call vae.encode"),
        ("ltx", (1, 8, 4), {}, r"takes \(batch, 4, frames, height, width\)"),
        ("ltx 2", (1, 4, 2, 1, 2), {}, "too small"),
        ("ltx with a timestep", (1, 4, 2, 2, 2), {}, "needs a timestep"),
        ("ltx with a timestep", (1, 4, 2, 2, 2), {"timestep": [0.1, 0.2]}, "one for each of the 1 clips"),
        ("ltx with a timestep", (1, 4, 2, 2, 2), {"timestep": "0.05"}, "timestep is '0.05'"),
        ("wan", (1, 4, 2, 2, 2), {"timestep": 0.05}, "this AutoencoderKLWan takes none"),
        ("wan", (1, 4, 0, 2, 2), {}, "too small"),
        ("wan", (1, 4, 2, 2, 2), {"output_device": "host"}, "output_device is 'host'"),
        ("wan", (1, 4, 2, 2, 2), {"output_device": "meta"}, "holds no values"),
        ("wan 2.2", (1, 3, 5, 33, 32), {"encode": True}, "32×33, but this VAE takes multiples of 16"),
        ("wan 2.2", (1, 3, 5, 32, 40), {"encode": True}, "40×32, but this VAE takes multiples of 16"),
        (lambda: torch.compile(build("wan")), (1, 4, 2, 2, 2), {}, "Pass its _orig_mod"),
        (lambda: diffusers.WanPipeline(None, None, build("wan"), None), (1, 4, 2, 2, 2), {}, "Pass its vae"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(make, shape, options, message):
    with pytest.raises(InputError, match=message):
        run_ours(build(make) if isinstance(make, str) else make(), torch.ones(shape), **options)


def test_a_long_decode_shows_progress_that_ends_at_its_total(monkeypatch):
    shares, update = [], api.tqdm.update
    monkeypatch.setattr(api.tqdm, "update", lambda bar, n: shares.append(n / bar.total) or update(bar, n))
    vae = build("wan")
    x = random_input(vae, 6, 2, frames=5)
    wb.vae.decode(vae, x, budget=min_budget(run_ours, vae, x))
    assert len(shares) > 9
    assert sum(shares) == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("name", ["wan 2.2", "ltx 2"])
def test_an_interrupt_leaves_no_frame_cache_alive_in_its_traceback(name, monkeypatch):
    seen, conv_input = [], strips.conv_input.conv_input

    def interrupted(toolchain, operands, options):
        seen.extend(weakref.ref(tensor) for tensor in operands if tensor is not None)
        if operands.x.shape[2] > 2 and options.cached:
            raise KeyboardInterrupt
        conv_input(toolchain, operands, options)

    monkeypatch.setattr(strips.conv_input, "conv_input", interrupted)
    ours, _, vae, x = case(name, False, frames=9, height=2)
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps its last traceback
        ours(vae, x, budget=min_budget(ours, vae, x))
    assert kept.tb
    assert not [tensor.shape for reference in seen if (tensor := reference()) is not None]


def test_an_image_with_group_norms_is_spared_the_host_overhead_of_streams(monkeypatch):
    monkeypatch.delattr(streams.Streams, "compute")
    x = random_input(vae := build("sdxl"), 6, 2)
    torch.testing.assert_close(run_ours(vae, x, budget=min_budget(run_ours, vae, x)), run_stock(vae, x))
