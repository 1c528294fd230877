"""The memory model against what the executor allocates for the real VAEs, as it would on a GPU.

On a CPU the allowance for a convolution's workspace is so large that it would hide a mistake in the rest.
"""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from jit_kernels.toolchain.launcher import PreparedLaunch
from workbench.vae import advice, strips
from workbench.vae.executor import Executor
from workbench.vae.from_diffusers import input_shape, read_network
from workbench.vae.planning import min_budget, plan_for
from workbench.vae.weights import WeightCache

BF16, META, GIB = torch.bfloat16, torch.device("meta"), 2**30


def simulated_peak(model, frames, height, width, encode, budget):
    """Also returns the plan. Kernels are planned but not launched, and attention takes no working memory."""
    vae, job = (
        advice._meta_vae(model),
        advice.modelled_job(advice._meta_vae(model), height, width, BF16, "cudnn", encode, frames),
    )
    network, plan = read_network(vae, encode=encode), plan_for(job, budget(job))
    x = torch.empty(input_shape(vae, height, width, encode=encode, frames=frames), dtype=BF16, device=META)[0]
    ops = strips.StripOps(WeightCache(network, META, BF16), strips.Toolchains("any", "any"), META, BF16)
    out_height, out_width, channels, _, out_frames = network.result_shape(job.input_shape)
    out = torch.empty(out_frames, channels, out_height, out_width, dtype=BF16, device=META)
    with torch.no_grad():
        run = Executor(network, job, plan, ops, float).run
        profile = wb.memory.profile(run, x.transpose(0, 1) if network.takes_video else x[None], out)
    return profile.allocated + job.result_bytes, plan


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setattr(PreparedLaunch, "__call__", lambda *_: None)
    monkeypatch.setattr(strips, "chunked_sdpa", lambda q, *_, **__: torch.empty_like(q))


@pytest.mark.parametrize(
    ("model", "frames", "height", "width", "encode", "gibibytes"),
    [
        ("wan", 17, 720, 1280, False, 50),
        ("wan", 9, 720, 1280, False, 2),
        ("wan", 9, 720, 1280, True, 3),
        ("wan-2.2", 9, 704, 1280, False, 4),
        ("wan-2.2", 13, 704, 1280, True, 50),
        ("ltx", 33, 704, 1216, False, 1),
        ("ltx-2", 25, 704, 1216, False, 50),
        ("qwen-image", 1, 1024, 1024, False, 0.3),
        ("flux", 1, 1024, 1024, False, 0.65),
    ],
)
@pytest.mark.slow
def test_the_predicted_peak_is_a_close_bound(model, frames, height, width, encode, gibibytes):
    peak, plan = simulated_peak(model, frames, height, width, encode, lambda _: int(gibibytes * GIB))
    assert 0.6 * plan.peak_bytes < peak <= plan.peak_bytes


@pytest.mark.parametrize(
    ("model", "frames", "height", "width", "gibibytes"),
    [("wan", 81, 720, 1280, 2), ("wan", 81, 480, 832, 1), ("wan-2.2", 121, 704, 1280, 4), ("ltx", 121, 704, 1216, 2)],
)
def test_usual_clips_fit_small_budgets_with_little_recomputation(model, frames, height, width, gibibytes):
    job = advice.modelled_job(advice._meta_vae(model), height, width, BF16, "cudnn", False, frames)
    steps = tuple(replace(step, transposed=False) if hasattr(step, "transposed") else step for step in job.steps)
    plain = replace(job, steps=steps)  # with all of the stock decode's FLOPs

    def seconds(job, size):
        return sum(pass_.seconds for pass_ in plan_for(job, size * GIB).passes)

    assert min_budget(job) < gibibytes * GIB
    assert seconds(job, gibibytes) <= seconds(plain, gibibytes) < 1.5 * seconds(plain, 50)
