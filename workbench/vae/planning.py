"""Plans how to run a VAE within a memory budget: the height of the strips, and which activations to store.

A GroupNorm needs the statistics of its whole input, and attention needs that input itself. So the work is a series of
passes, each of which ends before such a step. A pass goes down the image in strips of rows. Its output is stored if
there is room, in place of its input, which is freed as it is used. If not, only the statistics are kept, and later
passes recompute the strips from the last stored activation.

A video's strips each go through the clip in chunks of frames, so that frame caches are only a strip tall. Its passes
end where storing an activation saves later strips most of their halo. If that activation is too long to store, the
clip is cut into segments, each with a halo of frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

import torch

from jit_kernels import cdiv
from workbench._util.tables import plural
from workbench.errors import InputError
from workbench.memory.sizes import format_size
from workbench.vae.cost import Job, Pass, Split, cost_pass, norm_at
from workbench.vae.network import Network
from workbench.vae.steps import (
    Attention,
    Convolution,
    Shape,
    Step,
    closes_skip,
    for_one_frame,
    opens_skip,
    with_time_kernel,
)

MIN_STRIP_ROWS = 8
MAX_STRIP_BYTES, MAX_FILTER_INPUT = 2**30, 3 * 2**29
"""Convolution libraries slow down or fail near 2³¹ elements."""
MAX_SPARE_ATTENTION_BYTES = 2**29
CHUNK_FRAMES = (8, 4, 2, 1)
SEGMENT_LATENT_FRAMES = (64, 32, 16, 8, 4)
WORTHWHILE_GAIN = 0.03
"""A video's plan takes more memory only if that saves this share of the time."""


class Tiling(NamedTuple):
    strip_rows: dict[int, int]
    """The height of each pass's strips, by the index of the activation that the pass computes."""
    stored: frozenset[int]
    """Which of those activations are stored."""
    chunk_frames: int
    segment_frames: int
    """Of the output."""


@dataclass(frozen=True)
class Plan:
    passes: tuple[Pass, ...]
    attention_budget: int
    chunk_frames: int
    segment_frames: int
    summary: str

    @property
    def peak_bytes(self) -> int:
        return _peak_bytes(self.passes)


def job_for(
    network: Network,
    shape: Shape,
    dtype: torch.dtype,
    device_type: str,
    *,
    uses_norm_kernels: bool,
    uses_tensor_cores: bool,
    results: int,
) -> Job:
    """`shape` is that of the first step's input. `results` counts the images or clips whose result is on the device."""
    steps = network.steps if shape.frames > 1 else for_one_frame(network.steps)
    if uses_tensor_cores and shape.frames > 1:
        steps = tuple(map(_for_cudnn, steps))
    # After an encode, diffusers' distribution adds four tensors, each half the output's size.
    result_bytes = results * network.result_shape(shape).elements * dtype.itemsize * (3 if network.encodes else 1)
    return Job(steps, shape, dtype, device_type, uses_norm_kernels, uses_tensor_cores, result_bytes)


def _for_cudnn(step: Step) -> Step:
    """The same sums of a video's step, arranged to run faster."""
    if isinstance(step, Convolution) and step.resample == "up" and step.kernel_size == 3 and step.time.size == 1:
        return replace(step, transposed=not step.reflects)
    return with_time_kernel(step, stacked=True) if _is_faster_stacked(step) else step


def _is_faster_stacked(step: Step) -> bool:
    """cuDNN's conv3d took twice as long as the same sums in a conv2d, for Wan 2.1's 96 channels on an H100."""
    return isinstance(step, Convolution) and step.kernel_size == 3 and step.out_channels == 96


class BudgetTooSmall(InputError):
    def __init__(self, message: str, minimum: int = 0) -> None:
        super().__init__(message)
        self.minimum = minimum


@lru_cache(maxsize=64)
def plan_for(job: Job, budget: int) -> Plan:
    """The fastest plan that fits in `budget` bytes."""
    planner = _Planner(job)
    if (tiling := planner.fastest(budget)) is None:
        minimum = planner.min_budget()
        raise BudgetTooSmall(
            f"a budget of {budget} bytes is too small for this VAE at this size. "
            f"The least that would do is {minimum} bytes ({format_size(minimum, at_least=True)}).",
            minimum,
        )
    passes = planner.passes(tiling := planner.with_taller_strips(tiling, budget))
    attention_budget = job.min_attention_bytes + planner.spare_attention_bytes(passes, budget)
    return Plan(passes, attention_budget, tiling.chunk_frames, tiling.segment_frames, _summary(job, tiling, passes))


def min_budget(job: Job) -> int:
    return _Planner(job).min_budget()


class _Planner:
    def __init__(self, job: Job) -> None:
        self.job, self._costed = job, dict[tuple[int, int, Split, bool], Pass]()
        self.row_bytes: dict[int, int] = {}
        """The bytes in the largest row of any feature map, by the map's height."""
        for shape in job.shapes:
            nbytes = shape.width * shape.channels * job.dtype.itemsize
            self.row_bytes[shape.height] = max(self.row_bytes.get(shape.height, 0), nbytes)

    def fastest(self, budget: int) -> Tiling | None:
        fitting = []
        for tilings in self._candidates():
            if self._fits(tilings[-1], budget):
                tiling = next(tiling for tiling in tilings if self._fits(tiling, budget))
                fitting.append((sum(pass_.seconds for pass_ in self.passes(tiling)), tiling))
                if not self.job.is_video and len(fitting) == 1 and len(tiling.stored) == len(tiling.strip_rows) - 1:
                    break  # nothing is recomputed
        if not fitting:
            return None
        limit = min(seconds for seconds, _ in fitting) * (1 + WORTHWHILE_GAIN * self.job.is_video)
        fast = [tiling for seconds, tiling in fitting if seconds <= limit]
        return min(fast, key=lambda tiling: _peak_bytes(self.passes(tiling))) if self.job.is_video else fast[0]

    def min_budget(self) -> int:
        thinnest = (tilings[-1] for tilings in self._candidates() if tilings[-1].chunk_frames == 1)
        return min(_peak_bytes(self.passes(tiling)) for tiling in thinnest)

    def passes(self, tiling: Tiling) -> tuple[Pass, ...]:
        passes, start, strip_rows = [], 0, tiling.strip_rows
        for stop, rows in strip_rows.items():
            # A skip is a view, which keeps a strip of the pass before alive.
            stored_by = (start, start - 1) if self.job.shapes[start].skip_channels else (start,)
            source_rows = 0 if self.job.is_video else max(strip_rows.get(index, 0) for index in stored_by)
            key = (
                start,
                stop,
                Split(rows, source_rows, tiling.chunk_frames, tiling.segment_frames),
                stop in tiling.stored,
            )
            if key not in self._costed:
                self._costed[key] = cost_pass(self.job, *key)
            passes.append(self._costed[key])
            start = stop if stop in tiling.stored else start
        return tuple(passes)

    def spare_attention_bytes(self, passes: tuple[Pass, ...], budget: int) -> int:
        steps = self.job.steps
        peaks = [p.peak_bytes for p in passes if any(isinstance(step, Attention) for step in steps[p.start : p.stop])]
        return min(budget - max(peaks, default=0), MAX_SPARE_ATTENTION_BYTES)

    def with_taller_strips(self, tiling: Tiling, budget: int) -> Tiling:
        """Gives each pass the tallest strips that fit, by binary search, starting with the last pass.

        The two passes of a residual block keep equal strips. An image's attention keeps its spare bytes, since it
        gains more from room for its scores than from taller strips.
        """
        shapes = self.job.shapes
        spare = 0 if self.job.is_video else self.spare_attention_bytes(self.passes(tiling), budget)
        for stop in reversed([*tiling.strip_rows]):
            if shapes[stop].skip_channels and stop + 1 in tiling.strip_rows:
                continue
            together = (stop - 1, stop) if shapes[stop - 1].skip_channels and stop - 1 in tiling.strip_rows else (stop,)
            height = shapes[stop].height
            max_rows = min(height, MAX_STRIP_BYTES // self.row_bytes[height])
            options = sorted({_balanced(height, rows) for rows in range(tiling.strip_rows[stop], max_rows + 1)})
            while len(options) > 1:
                middle = len(options) // 2
                trial = tiling._replace(strip_rows=tiling.strip_rows | dict.fromkeys(together, options[middle]))
                fits = self._fits(trial, budget) and self.spare_attention_bytes(self.passes(trial), budget) >= spare
                tiling, options = (trial, options[middle:]) if fits else (tiling, options[:middle])
        return tiling

    def _fits(self, tiling: Tiling, budget: int) -> bool:
        return all(
            pass_.peak_bytes <= budget
            and (pass_.max_filter_input <= MAX_FILTER_INPUT or tiling.chunk_frames * pass_.strip_rows <= MIN_STRIP_ROWS)
            for pass_ in self.passes(tiling)
        )

    def _candidates(self) -> Iterator[list[Tiling]]:
        """Lists of tilings that differ only in their strips, from whole maps to thin ones. The first store the most."""
        job, heights = self.job, self._strip_heights()
        stops, last = _video_stops(job) if job.is_video else _image_stops(job), len(job.steps)
        always = {stop for stop in stops if not job.is_video and _adjoins_attention(job, stop)}
        chunks = sorted({min(frames, max(shape.frames for shape in job.shapes)) for frames in CHUNK_FRAMES})
        sizes = sorted({0, *(job.shapes[stop].elements for stop in stops)}, reverse=True)
        choices = (always | {stop for stop in stops if job.shapes[stop].elements <= size} for size in sizes)
        for stored in dict.fromkeys(map(frozenset, choices)):
            ends = [*(sorted(stored) if job.is_video else stops), last]
            by_stop = dict.fromkeys(tuple(rows[job.shapes[stop].height] for stop in ends) for rows in heights)
            for frames in product(chunks, _segment_lengths(job) if stored else [job.shapes[-1].frames]):
                yield [Tiling(dict(zip(ends, rows, strict=True)), stored, *frames) for rows in by_stop]

    def _strip_heights(self) -> list[dict[int, int]]:
        """By the map's height, for fewer and fewer bytes in a strip."""
        choices: list[dict[int, int]] = []
        nbytes = float(min(MAX_STRIP_BYTES, max(height * row for height, row in self.row_bytes.items())))
        while not choices or max(choices[-1].values()) > MIN_STRIP_ROWS:
            rows = {height: max(MIN_STRIP_ROWS, int(nbytes // row)) for height, row in self.row_bytes.items()}
            choices.append({height: _balanced(height, count) for height, count in rows.items()})
            nbytes *= 0.7
        return choices


def _image_stops(job: Job) -> list[int]:
    """The indices of the activations at which passes must end."""
    indices = range(1, len(job.steps))
    return [i for i in indices if _adjoins_attention(job, i) or ((norm := norm_at(job.steps, i)) and norm.groups)]


def _video_stops(job: Job) -> list[int]:
    """Where passes may end: after the last block at each resolution, and before attention that follows downsampling."""
    steps, shapes = job.steps, job.shapes
    open_skips = accumulate(opens_skip(step) - closes_skip(step) for step in steps)
    outside = [index for index, count in enumerate(open_skips, 1) if count == 0 and index < len(steps)]
    last_blocks = {shapes[index].height: index for index in outside if closes_skip(steps[index - 1])}
    last_blocks.pop(shapes[-1].height, None)
    attention = (i for i in outside if isinstance(steps[i], Attention) and shapes[i].height < shapes[0].height)
    return sorted({*last_blocks.values(), *attention})


def _segment_lengths(job: Job) -> list[int]:
    frames = job.shapes[-1].frames
    per_latent = cdiv(frames - 1, job.input_shape.frames - 1) if frames > job.input_shape.frames else 1
    return sorted({frames, *(_balanced(frames, count * per_latent) for count in SEGMENT_LATENT_FRAMES)}, reverse=True)


def _adjoins_attention(job: Job, index: int) -> bool:
    return any(isinstance(step, Attention) for step in job.steps[index - 1 : index + 1])


def _balanced(length: int, max_part: int) -> int:
    """The smallest part that divides `length` into no more parts than `max_part` does."""
    return cdiv(length, cdiv(length, max_part))


def _peak_bytes(passes: tuple[Pass, ...]) -> int:
    return max(pass_.peak_bytes for pass_ in passes)


def _summary(job: Job, tiling: Tiling, passes: tuple[Pass, ...]) -> str:
    strips, recomputed = max(pass_.strip_count for pass_ in passes), len(passes) - 1 - len(tiling.stored)
    parts = [f"in up to {strips} strips" if strips > 1 else "in whole frames" if job.is_video else "whole"]
    if recomputed and strips > 1:
        parts.append(f"computing {recomputed} of its maps again")
    if job.is_video:
        parts.append(f"{plural(tiling.chunk_frames, 'frame')} at a time")
    if (segments := cdiv(job.shapes[-1].frames, tiling.segment_frames)) > 1:
        parts.append(f"in {segments} segments")
    return ", ".join(parts)
