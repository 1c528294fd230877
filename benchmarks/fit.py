"""`wb.memory.fit` beside the resident model and diffusers' block offloading with a stream. Weights are random.

It needs a card of 40 GiB and 64 GiB of host memory. Name "flux", "wan" or "pipeline" to run only those. With no GPU
it prints the predictions for an H100.
"""

import argparse
import gc
import sys
import time
from functools import partial
from typing import Any

import diffusers
import torch
from torch import nn

import workbench as wb
from workbench.memory.fitting.call_plan import plan_call
from workbench.memory.planning.pipeline import PipelinePlanner, card_for
from workbench.studies.fit.steps import fitted_step, median_seconds, random_inputs, weight_bytes, with_random_weights

GIB, H100 = 2**30, card_for("h100")


def link_rate() -> float:
    host, card = (
        torch.empty(GIB, dtype=torch.uint8, pin_memory=True),
        torch.empty(GIB, dtype=torch.uint8, device="cuda"),
    )
    return GIB / median_seconds(lambda: card.copy_(host, non_blocking=True))[0]


def compare(name: str, size: tuple[int, int, int], budgets: list[int], blocks: int | None = None) -> None:
    """The model is stock, as diffusers' is."""
    planner = PipelinePlanner(name)
    meta_model, inputs = planner.models["transformer"], planner.arguments("transformer", *size) | {"return_dict": False}
    wb.patch(meta_model).undo()
    if blocks:
        meta_model.blocks = meta_model.blocks[:blocks]
    for gib in budgets:
        with torch.no_grad():
            plan = plan_call(meta_model, meta_model, ((), inputs), gib * GIB, H100.roofs)
        seconds = plan.layout_within(gib * GIB, 0).seconds(plan.workload, H100.link_rate)
        outcome = f"{1e3 * seconds:.0f} ms; runs {plan.chunking}" if plan.fits(gib * GIB) else "does not fit"
        print(f"{name} in {gib} GiB, predicted for an H100: {outcome}", flush=True)
    if torch.cuda.is_available():
        measure(name, with_random_weights(meta_model), random_inputs(inputs), budgets)


def measure(name: str, model: Any, inputs: dict[str, Any], budgets: list[int]) -> None:
    call, rate, runs = partial(model, **inputs), link_rate(), 5 if name == "flux" else 2
    resident, (expected,) = median_seconds(partial(model.cuda(), **inputs), runs)
    print(f"{name}, resident: {1e3 * resident:.0f} ms. The link moves {rate / 1e9:.1f} GB/s.")
    model.cpu()
    for gib in budgets:
        step, (result,) = fitted_step(model, call, gib * GIB, runs)
        bound = max(resident, (weight_bytes(model) - (gib - 2) * GIB) / rate)
        error = (result.float() - expected.float()).norm() / expected.float().norm()
        print(
            f"fit, {gib} GiB: {1e3 * step.seconds:.0f} ms, {step.seconds / bound:.2f}× the bound; "
            f"{step.reserved / GIB:.2f} GiB reserved; relative error {error:.1e}",
            flush=True,
        )
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1, use_stream=True)
    seconds = median_seconds(call, runs)[0]
    print(f"diffusers: {1e3 * seconds:.0f} ms; {torch.cuda.max_memory_reserved() / GIB:.2f} GiB reserved\n", flush=True)


class Tokenizer:
    """Makes every prompt the same random tokens."""

    model_max_length, added_tokens_encoder = 77, ()

    def tokenize(self, prompt: str) -> list[str]:
        return []

    def __call__(self, prompts: list[str], max_length: int = 8, **_: Any) -> Any:
        return argparse.Namespace(input_ids=torch.randint(1000, (len(prompts), max_length)))


def whole_pipeline() -> None:
    models: dict[str, nn.Module] = {
        name: with_random_weights(part) for name, part in PipelinePlanner("flux").models.items()
    }
    models["text_encoder"].embeddings.position_ids.copy_(torch.arange(77))
    models["vae"].register_to_config(shift_factor=0.1159)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler=scheduler, tokenizer=Tokenizer(), tokenizer_2=Tokenizer(), **models)
    pipe.set_progress_bar_config(disable=True)
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(8 * GIB / torch.cuda.mem_get_info()[1])
    fitted, times = wb.memory.fit(pipe), []
    for _ in range(2):
        start = time.perf_counter()
        pipe("", height=1024, width=1024, num_inference_steps=28)
        times.append(time.perf_counter() - start)
    print(f"{fitted}\n28 steps at 1024², capped at 8 GiB: {times[1]:.1f} s, and {times[0] - times[1]:.1f} s of set-up.")
    print(f"{torch.cuda.max_memory_reserved() / GIB:.2f} GiB reserved")
    torch.cuda.set_per_process_memory_fraction(1.0)


CASES = {
    "flux": partial(compare, "flux", (1024, 1024, 1), [4, 8, 12, 16, 20]),
    "wan": partial(compare, "wan-14b", (1280, 720, 81), [8], blocks=8),
    "pipeline": whole_pipeline if torch.cuda.is_available() else lambda: None,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case]()
        gc.collect()
