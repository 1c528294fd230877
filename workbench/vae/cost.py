"""Predicts the peak memory and the time of one pass, by following a strip back from its last step to its first.

The memory is an upper bound on what the executor allocates. Sizes count elements, unless they are named as bytes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from jit_kernels import cdiv
from jit_kernels.internal import conv_input, group_norm_max_parts
from workbench.attention.call import describe
from workbench.attention.memory_cost import tile_bytes
from workbench.attention.tiling import MIN_SIDE
from workbench.vae.steps import Attention, Convolution, Fork, Norm, PixelShuffle, Shape, Step, activation_shapes

MAX_UNMERGED_STRIPS = 8
"""How many strips' statistics may wait to be merged. Merging after every strip would cost a launch each."""
# Python's time for one step on one chunk, and a fast GPU's rates. Only their ratios matter, to rank plans.
_HOST_SECONDS_PER_STEP, _FLOPS_PER_SECOND, _BYTES_PER_SECOND = 2e-4, 4e14, 2.5e12
_MAX_EPILOGUE_CHANNELS = 2048  # of the GroupNorm family's channels-last kernels
_MIB = 2**20


@dataclass(frozen=True)
class Job:
    """Everything that a plan depends on, apart from the budget. A batch runs one image or clip at a time."""

    steps: tuple[Step, ...]
    input_shape: Shape
    dtype: torch.dtype
    device_type: str
    uses_norm_kernels: bool
    """Whether our kernels run between the convolutions. They need no temporaries."""
    uses_tensor_cores: bool
    """Whether convolutions run on cuDNN's tensor-core kernels, which need no im2col buffer."""
    result_bytes: int
    """For the whole batch; 0 if the result is on another device."""

    @cached_property
    def shapes(self) -> list[Shape]:
        return activation_shapes(self.steps, self.input_shape)

    @property
    def is_video(self) -> bool:
        return self.input_shape.frames > 1

    @cached_property
    def has_group_norms(self) -> bool:
        return any(norm.groups for index in range(len(self.steps)) if (norm := norm_at(self.steps, index)))

    @cached_property
    def min_attention_bytes(self) -> int:
        """Enough for attention tiles that are worth their launches, though smaller ones would run."""
        nbytes = 0
        for step, shape in zip(self.steps, self.shapes, strict=False):
            if isinstance(step, Attention):
                side = max(MIN_SIDE, min(shape.height * shape.width // 16, 2048))
                tokens = torch.empty(side, shape.channels, dtype=self.dtype, device="meta")
                call = describe(tokens, tokens, tokens, None, 0.0, None, False, self.dtype)
                nbytes = max(nbytes, tile_bytes(replace(call, device=self.device_type), 1, side, side, training=False))
        return nbytes


class Split(NamedTuple):
    """How a pass divides its work."""

    strip_rows: int
    source_rows: int
    """The height of the strips that its input is stored in."""
    chunk_frames: int
    segment_frames: int


class Pass(NamedTuple):
    """Computes activation `stop` from the stored activation `start`, strip by strip."""

    start: int
    stop: int
    strip_rows: int
    strip_count: int
    stores_output: bool
    peak_bytes: int
    seconds: float
    """For the whole image or clip."""
    max_filter_input: int
    """The most elements that one call of the convolution library reads."""


class _Extent(NamedTuple):
    """The most that a step sees of an activation."""

    shape: Shape
    rows: int
    frames: int
    """Over a segment."""
    chunk_frames: int

    @property
    def frame(self) -> int:
        return self.rows * self.shape.width * self.shape.channels

    @property
    def chunk(self) -> int:
        return self.chunk_frames * self.frame


class _StepCost(NamedTuple):
    working_bytes: int = 0
    """While the step runs, above its input."""
    held: int = 0
    """While any step runs."""
    weights: int = 0
    flops: int = 0
    """For each frame of output."""
    cache_traffic: int = 0
    """For each chunk."""
    filter_input: int = 0


def norm_at(steps: tuple[Step, ...], index: int) -> Norm | None:
    """The norm that reads activation `index`."""
    return step.norm if index < len(steps) and isinstance(step := steps[index], Convolution | Attention) else None


def cost_pass(job: Job, start: int, stop: int, split: Split, stores: bool) -> Pass:
    itemsize, extents = job.dtype.itemsize, _extents(job, start, stop, split)
    strip_count = cdiv(job.shapes[stop].height, split.strip_rows)
    working_bytes = 2 * extents[stop].chunk * itemsize if stop == len(job.steps) else 0  # on its way to the result
    costs, calls, device_seconds = [], 0, 0.0
    for index in range(start, stop):
        costs.append(cost := _step_cost(job, index, start, extents[index], extents[index + 1]))
        working_bytes = max(working_bytes, cost.working_bytes + _input_elements(job, index, start, extents) * itemsize)
        calls += (chunks := cdiv(max(extents[start].frames, extents[index].frames), split.chunk_frames))
        device_seconds += cost.flops * extents[index + 1].frames / _FLOPS_PER_SECOND
        device_seconds += chunks * cost.cache_traffic * itemsize / _BYTES_PER_SECOND
    working_bytes += sum(cost.held for cost in costs) * itemsize
    stored_bytes = _stored_elements(job, start, stop, extents, split, stores) * itemsize

    weight_bytes = sum(cost.weights for cost in costs) * itemsize
    overhead = weight_bytes + weight_bytes // (stop - start)  # converted weights, and one more while it is converted
    overhead += (MAX_UNMERGED_STRIPS * 3 + len(job.steps)) * 2048  # GroupNorm statistics
    if job.uses_norm_kernels and (norm := norm_at(job.steps, stop)):  # three floats a group, from each thread block
        blocks = group_norm_max_parts(extents[stop].frame)
        overhead += 2 * min(strip_count, MAX_UNMERGED_STRIPS + 1) * 12 * norm.groups * blocks
    overhead += working_bytes // 20  # the allocator's rounding
    if job.device_type != "cpu":
        overhead += min(8 * _MIB, stored_bytes + working_bytes) + stored_bytes // 100
    peak_bytes = job.result_bytes + stored_bytes + working_bytes + overhead
    runs = strip_count * cdiv(job.shapes[-1].frames, split.segment_frames)
    seconds = runs * max(calls * _HOST_SECONDS_PER_STEP, device_seconds)
    max_filter_input = max(cost.filter_input for cost in costs)
    return Pass(start, stop, split.strip_rows, strip_count, stores, peak_bytes, seconds, max_filter_input)


def _extents(job: Job, start: int, stop: int, split: Split) -> dict[int, _Extent]:
    """By activation. A halo depends on whether a range starts at an odd index, so both are tried."""
    extents, rows, frames = {}, split.strip_rows, split.segment_frames
    for index in range(len(job.steps) if job.is_video else stop, start - 1, -1):
        shape = job.shapes[index]
        if index < len(job.steps) and job.is_video:
            frames = max(len(job.steps[index].input_frames(range(odd, odd + frames))) for odd in (0, 1))
        if index < stop and isinstance(job.steps[index], Attention) and job.is_video:
            rows = shape.height
        elif index < stop:
            rows = max(len(job.steps[index].input_rows(range(odd, odd + rows))) for odd in (0, 1))
        frames = min(frames, shape.frames)
        if index <= stop:
            rows = min(rows, shape.height)
            extents[index] = _Extent(shape, rows, frames, min(frames, split.chunk_frames))
    return extents


def _input_elements(job: Job, index: int, start: int, extents: dict[int, _Extent]) -> int:
    """What is alive of a step's input, other than the stored activation."""
    extent = extents[index]
    if index == 0:
        return 3 * extent.chunk  # and what converting it from another device or dtype takes
    if index > start:  # a skip is a view of a slightly taller strip
        return extent.chunk_frames * min(extent.rows + 2, extent.shape.height) * extent.shape.row_elements
    is_read_by_strips = isinstance(job.steps[index], Attention) or ((norm := norm_at(job.steps, index)) and norm.groups)
    return 0 if is_read_by_strips else extent.chunk


def _stored_elements(job: Job, start: int, stop: int, extents: dict[int, _Extent], split: Split, stores: bool) -> int:
    source, target = (job.shapes[index]._replace(frames=extents[index].frames) for index in (start, stop))
    stored = source.elements if start else 0
    if job.is_video:
        return stored + stores * target.elements
    if not stores or split.strip_rows >= target.height:
        return stored
    # The input is freed a whole strip at a time, and only once its last row has served as a halo.
    halo_rows = max(0, extents[start].rows - split.strip_rows * source.height // target.height)
    return max(stored, target.elements) + min(stored, (split.source_rows + halo_rows) * source.row_elements)


def _step_cost(job: Job, index: int, start: int, inputs: _Extent, outputs: _Extent) -> _StepCost:
    step, itemsize = job.steps[index], job.dtype.itemsize
    # The convolution before may have left its bias and its residual to be added. That is a view of a taller strip.
    previous = job.steps[index - 1] if index > start else None
    is_unfinished = isinstance(previous, Convolution)
    has_residual = isinstance(previous, Convolution) and previous.ends_residual
    residual = (
        has_residual * inputs.chunk_frames * min(inputs.rows + 4, inputs.shape.height) * inputs.shape.row_elements
    )
    if isinstance(step, Convolution):
        cost = _convolution_cost(job, step, inputs, outputs, 0 if step.norm and step.norm.groups else residual)
    elif isinstance(step, Attention):
        cost = _attention_cost(job, step, inputs, outputs)
    elif isinstance(step, PixelShuffle):  # its output waits while its first frames go on
        cost = _StepCost(held=inputs.chunk)
    elif isinstance(step, Fork):  # a chunk waits for the block's output, and with a lag, part of the one before
        cost = _StepCost(held=2 * inputs.chunk)
    elif step.method == "mean":  # the skip's frames side by side, then their channels reordered, then the mean
        fork = job.shapes[max(i for i in range(index) if isinstance(job.steps[i], Fork))]
        skip = inputs.chunk_frames * step.frames * inputs.rows * step.side * fork.width * fork.channels
        cost = _StepCost(2 * skip * itemsize + inputs.chunk * itemsize + _unfused_bytes(job, skip, False))
    else:  # likewise, with the channels repeated, then shuffled; each with a frame and a row to crop at both ends
        cost = _StepCost(3 * (inputs.chunk_frames + 2) * (inputs.rows + 2) * inputs.shape.row_elements * itemsize)
    finishing_bytes = residual * itemsize + _unfused_bytes(job, inputs.chunk, _suits_epilogue(inputs.shape))
    return cost._replace(working_bytes=max(cost.working_bytes, is_unfinished * finishing_bytes))


def _attention_cost(job: Job, step: Attention, inputs: _Extent, outputs: _Extent) -> _StepCost:
    """All keys and values of a frame; and a strip's norm, query and two results. A video also gathers its frames."""
    shape = inputs.shape
    elements = (2 * shape.height + 4 * inputs.rows) * shape.row_elements + job.is_video * outputs.chunk
    unfused = _unfused_bytes(job, inputs.frame, _suits_kernels(step.norm, shape))
    return _StepCost(
        elements * job.dtype.itemsize + job.min_attention_bytes + unfused,
        weights=4 * (shape.channels + 1) * shape.channels,
        flops=4 * outputs.frame * shape.height * shape.width,
    )


def _convolution_cost(job: Job, step: Convolution, inputs: _Extent, outputs: _Extent, residual: int) -> _StepCost:
    """`residual` is alive until the filter's input is built."""
    itemsize, time = job.dtype.itemsize, step.time
    in_channels, out_channels = inputs.shape.channels, outputs.shape.channels
    rows = max(len(step.padded_rows(range(odd, odd + outputs.rows))) for odd in (0, 1))
    frame = rows * len(step.padded_columns(inputs.shape)) * in_channels
    filter_input = frame * (time.size * inputs.chunk_frames if time.stacked else inputs.chunk_frames + time.size - 1)
    fan_in = (4 if step.transposed else time.size * step.kernel_size**2) * in_channels
    filters = fan_in * out_channels * (4 if step.transposed else 1)

    if not job.uses_tensor_cores:
        im2col = fan_in * outputs.chunk // out_channels
        workspace_bytes = (im2col + filter_input + outputs.chunk + filters) * max(itemsize, 4)
    elif in_channels % 8 or out_channels % 8:  # cuDNN pads the channels
        workspace = filter_input * 8 // min(in_channels, 8) + outputs.chunk * 8 // min(out_channels, 8)
        workspace_bytes = workspace * itemsize
    else:
        workspace_bytes = filters * itemsize
    temporary_bytes = max(
        workspace_bytes,
        _unfused_bytes(job, max(inputs.chunk, inputs.chunk_frames * frame), _suits_kernels(step.norm, inputs.shape)),
        _unfused_bytes(job, outputs.chunk, _suits_epilogue(outputs.shape)),
    )
    results = max(outputs.chunk * (1 + step.starts_residual), residual)
    if step.starts_residual and not (step.norm and step.norm.groups):
        # The sum that the skip connection takes; and for a shortcut, that sum gathered, normalised and projected.
        shortcut = (1 + bool(step.shortcut_norm)) * inputs.chunk + outputs.chunk if step.shortcut else 0
        results = max(results, residual + inputs.chunk + shortcut)
    # A block's output lags its input by the lookahead of both convolutions. The lagging frames are copied once.
    lag = 4 * time.lookahead * outputs.frame if step.starts_residual else 0
    return _StepCost(
        (filter_input + results + lag // 2) * itemsize + temporary_bytes,
        held=(time.size - 1) * frame + lag // 2 + time.skips_first_frame * inputs.chunk,
        weights=filters + (bool(step.shortcut) * in_channels + 3) * out_channels,
        flops=2 * fan_in * outputs.frame,
        cache_traffic=3 * (time.size - 1) * frame,
        filter_input=filter_input,
    )


def _suits_kernels(norm: Norm | None, shape: Shape) -> bool:
    return _suits_epilogue(shape) if norm and norm.groups else conv_input.suits_kernel(shape.channels)


def _suits_epilogue(shape: Shape) -> bool:
    return shape.channels % 8 == 0 and shape.channels <= _MAX_EPILOGUE_CHANNELS


def _unfused_bytes(job: Job, elements: int, suits_kernels: bool) -> int:
    """The temporaries of a norm, or of a bias and a residual add, in plain PyTorch."""
    if job.uses_norm_kernels and suits_kernels:
        return 0
    return elements * (2 if job.uses_norm_kernels else 4) * max(job.dtype.itemsize, 4)
