"""Times each way of decoding with `wb.bench`'s timer, in interleaved rounds.

Unlike there, the device is not held while a call is queued: much of a strip's time is host overhead, which must count.
"""

import copy
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from workbench._util.out_of_memory import suppress_out_of_memory
from workbench._util.tables import Table, TableDisplay, format_time
from workbench.errors import CheckError
from workbench.measure import default_device
from workbench.measure.backends import record_backends
from workbench.measure.machine import device_name
from workbench.measure.timers import timer_for
from workbench.measure.timings import MIN_ROUNDS, Estimate, is_emulator
from workbench.memory.sizes import format_size, parse_size
from workbench.studies.vae.quality import diffusers_tiling, load_vae, psnr
from workbench.suites.peers import can_compile
from workbench.vae import decode
from workbench.vae.from_diffusers import input_shape
from workbench.vae.models import class_of, with_random_weights

STOCK, TILED, COMPILED, FASTVAE, OURS = "stock", "blended tiles", "torch.compile", "fastvae", "wb.vae"
_GPU_ROUNDS = 9

Size = tuple[int, ...]
"""The result's height and width, after a video's frames."""
Decodes = Mapping[tuple[str, str | None], Callable[[], Tensor]]
"""The calls to time, by method and budget."""


@dataclass(frozen=True)
class DecodeTiming:
    """One method's time in microseconds, and its budget and peak memory in bytes above the weights."""

    method: str
    budget: int | None
    time: Estimate
    peak: int
    decibels: float | None
    """PSNR against the benchmark's reference; None if they are identical."""
    backend: str = "torch"
    """The jit_kernels back end that really ran, or "torch" if none did, or if an older release stored it."""

    @property
    def emulated(self) -> bool:
        """Whether it ran in the emulator, whose time says nothing about a GPU's."""
        return is_emulator(self.backend)


@dataclass(frozen=True)
class DecodeBenchmark(TableDisplay):
    """The time, peak memory and error of each way to decode one VAE at one size."""

    title: str
    device: str
    reference: str
    """What PSNR is measured against."""
    laps: tuple[DecodeTiming, ...]
    """One timing for each method and budget. The name is a key in stored results."""

    def lap(self, method: str, budget: str | None = None) -> DecodeTiming:
        """The timing of one method, such as "stock" or "wb.vae", under one budget."""
        wanted = method, None if budget is None else parse_size(budget)
        return next(timing for timing in self.laps if (timing.method, timing.budget) == wanted)

    def table(self) -> Table:
        rows = [
            [
                timing.method,
                format_size(timing.budget) if timing.budget else "",
                _format_time(timing),
                format_size(timing.peak),
                f"{timing.decibels:.1f}" if timing.decibels else "",
            ]
            for timing in self.laps
        ]
        headers = ["", "budget", "time (95% interval)", "peak", f"dB against {self.reference}"]
        return Table(f"{self.title}, on {self.device}", headers, rows)


def _format_time(timing: DecodeTiming) -> str:
    if timing.time.low == timing.time.high:
        return f"{format_time(timing.time.median)} (one sample, no interval)"
    return "emulated: no verdict" if timing.emulated else str(timing.time)


@torch.no_grad()
def benchmark_decodes(budgets: Sequence[str], *, large: bool) -> list[DecodeBenchmark]:
    """Benchmarks FLUX's VAE at 1024×1024 under each budget, beside the stock, tiled and compiled decodes.

    Weights are random. `large` adds cases whose stock decodes need a 40 GiB card. A CPU runs the small VAE instead.
    """
    if default_device().type == "cpu":
        return [compare_methods("Our small VAE, 256² fp32", load_vae(None), (256, 256), ["24MiB", "32MiB", None])]

    benchmarks = [
        compare_methods(
            "FLUX.1 layout, 1024² bf16",
            flux := random_vae("flux"),
            (1024, 1024),
            [*budgets, None],
            compiled=can_compile(),
        )
    ]
    if large:
        benchmarks.append(compare_methods("FLUX.1 layout, 2048² bf16", flux, (2048, 2048), ["2.4GiB"]))
        benchmarks.append(time_ours_only("FLUX.1 layout, 4096² bf16", flux, (4096, 4096), "2GiB"))
        benchmarks.append(
            compare_methods("Qwen-Image layout, 1024² bf16", random_vae("qwen-image"), (1024, 1024), ["1GiB"])
        )
        del flux
        benchmarks.append(
            time_ours_only(
                "SDXL layout upcast to fp32, 2048², capped at 6 GiB",
                random_vae("sdxl", torch.float16),
                (2048, 2048),
                None,
                "6GiB",
            )
        )
    return benchmarks


def random_vae(model: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    with default_device():
        return torch.nn.Module.to(with_random_weights(model), dtype)


def compare_methods(
    title: str,
    vae: Any,
    size: Size,
    budgets: Sequence[str | None],
    *,
    compiled: bool = False,
    tile: int = 512,
    once: bool = False,
) -> DecodeBenchmark:
    """`tile` is the side of diffusers' tiles. A Wan video also gets fastvae as a peer, if that is installed.

    With `once`, each decode is timed a single time after its warm-up, and has no interval.
    """
    latents = _random_latents(vae, size)
    expected = decode(copy.deepcopy(vae).float(), latents.float())
    decodes: dict[tuple[str, str | None], Callable[[], Tensor]] = {
        (STOCK, None): partial(_stock_decode, vae, latents),
        (TILED, None): partial(_tiled_decode, vae, latents, min(tile, max(size) // 2)),
    }
    if compiled:
        torch.compiler.reset()
        channels_last = copy.deepcopy(vae).to(memory_format=torch.channels_last)
        decodes[COMPILED, None] = partial(torch.compile(_stock_decode, dynamic=False), channels_last, latents)
    if len(size) == 3 and latents.is_cuda and class_of(vae).layout == "wan" and find_spec("fastvae"):
        decodes[FASTVAE, None] = partial(import_module("fastvae").FastVAEDecoder.from_vae(vae).decode, latents)
    decodes |= {(OURS, budget): partial(decode, vae, latents, budget=budget) for budget in budgets}
    timings = _time_decodes(decodes, expected, vae.device, once)
    return DecodeBenchmark(title, device_name(latents.device), "fp32", timings)


def time_ours_only(
    title: str,
    vae: Any,
    size: Size,
    budget: str | None,
    cap: str | None = None,
    output_device: str | None = None,
    *,
    once: bool = False,
) -> DecodeBenchmark:
    """`cap` limits what torch may take from the card."""
    latents = _random_latents(vae, size)
    run = partial(decode, vae, latents, output_device=output_device)
    expected = run()
    with _memory_cap(parse_size(cap), latents.device) if cap else nullcontext():
        timings = _time_decodes({(OURS, budget): partial(run, budget=budget)}, expected, vae.device, once)
    return DecodeBenchmark(title, device_name(latents.device), "ours with the whole card", timings)


def _stock_decode(vae: Any, latents: Tensor) -> Any:
    return vae.decode(latents, return_dict=False)[0]


def _tiled_decode(vae: Any, latents: Tensor, tile: int) -> Any:
    with diffusers_tiling(vae, tile):
        return _stock_decode(vae, latents)


def _random_latents(vae: Any, size: Size) -> Tensor:
    frames, height, width = (1, *size)[-3:]
    return torch.randn(input_shape(vae, height, width, encode=False, frames=frames), dtype=vae.dtype, device=vae.device)


def _time_decodes(
    decodes: Decodes, expected: Tensor, device: torch.device, once: bool = False
) -> tuple[DecodeTiming, ...]:
    """A decode that does not fit this card is left out."""
    timer, first_calls = timer_for(device), {}
    for key, run in decodes.items():  # which also warms it up
        with suppress_out_of_memory(), record_backends() as ran:
            quality = psnr(run(), expected)
            first_calls[key] = quality if quality < 1000 else None, " + ".join(sorted(ran)) or "torch"

    samples, order, rng = {key: list[float]() for key in first_calls}, list(first_calls), random.Random(0)
    is_slow = device.type == "cpu" or (expected.ndim == 5 and expected.shape[2] > 1)

    def peak_of(call: Callable[[], object]) -> int:
        return timer.peak_bytes(lambda: call)

    def sample(key: tuple[str, str | None]) -> None:
        samples[key].append(timer.sample([decodes[key]]).device)

    peaks = {}
    for _ in range(1 if once else MIN_ROUNDS if is_slow else _GPU_ROUNDS):
        rng.shuffle(order)
        for key in order:
            if device.type == "cuda":  # whose allocator keeps the peak anyway, so that it needs no run of its own
                peaks[key] = peak_of(partial(sample, key))
            else:
                sample(key)

    timings = []
    for (method, budget), (decibels, backend) in first_calls.items():
        limit = None if budget is None else parse_size(budget)
        peak = peaks.get((method, budget)) or peak_of(decodes[method, budget])
        if limit is not None and peak > limit:
            raise CheckError(f"a decode took {peak} bytes, in a budget of {limit}.")
        timings.append(DecodeTiming(method, limit, Estimate.of(samples[method, budget]), peak, decibels, backend))
    return tuple(timings)


@contextmanager
def _memory_cap(size: int, device: torch.device) -> Iterator[None]:
    allocator = torch.get_device_module(device)
    if device.type == "mps":  # which cannot report its cap; torch starts from this one
        before = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "1.7"))
        total = allocator.recommended_max_memory()
    else:
        before, total = allocator.get_per_process_memory_fraction(), allocator.mem_get_info()[1]
    allocator.empty_cache()
    allocator.set_per_process_memory_fraction(min(1.0, size / total))
    try:
        yield
    finally:
        allocator.set_per_process_memory_fraction(before)
