"""Computes a strip of rows through a run of steps, as a stream of chunks of frames. The steps have no GroupNorm.

Each step is an iterator over the one before it. They are built from `map`, which, unlike a generator's local
variables, lets go of a chunk as soon as it is used. The memory model in cost.py counts on that. There are no closures,
since a traceback would keep their frame caches alive even after its frames are cleared.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from operator import attrgetter

import torch

from workbench.vae.chunks import ONE_FRAME, Chunk, Skip, Source, compacted
from workbench.vae.cost import Job
from workbench.vae.frame_cache import FrameCache
from workbench.vae.resampling import pixel_shuffle, resampled_skip
from workbench.vae.steps import (
    Attention,
    Convolution,
    Fork,
    Join,
    PixelShuffle,
    Region,
    Shape,
    closes_skip,
    input_region,
    opens_skip,
    overlap,
    split,
)
from workbench.vae.strips import StripOps

Stream = Iterator[Chunk]


@dataclass(frozen=True)
class Streams:
    job: Job
    ops: StripOps
    source: Source
    chunk_frames: int
    attention_budget: int

    def compute(self, index: int, region: Region, skips: tuple[Skip, ...] = ()) -> Stream:
        """That region of activation `index`. The blocks that it lies in fill `skips`, the innermost last."""
        if index == self.source.position:
            return map(self.source.read, map(Region, split(region.frames, self.chunk_frames), repeat(region.rows)))

        step, in_shape = self.job.steps[index - 1], self.job.shapes[index - 1]
        if closes_skip(step):
            skips = (*skips, Skip(step.skip_region(region) if isinstance(step, Join) else region))
        inputs = self.compute(index - 1, input_region(step, region, in_shape), skips[: len(skips) - opens_skip(step)])
        if isinstance(step, Convolution):
            cache = FrameCache(step, region.frames, in_shape.frames, self.chunk_frames)
            return _ConvolutionStream(self.ops, step, in_shape, region, skips, cache).outputs(inputs)
        if isinstance(step, Join):
            return map(partial(self._join, step, skips[-1], region.rows), inputs)
        inputs = map(self.ops.finished, inputs)
        match step:
            case Attention():
                return map(partial(self._attend, step, in_shape, region.rows), inputs)
            case PixelShuffle():
                return _unpacked(map(partial(self._shuffle, step, region), inputs))
            case Fork():
                return map(partial(_fork, skips[-1]), inputs)

    def _attend(self, step: Attention, shape: Shape, rows: range, chunk: Chunk) -> Chunk:
        y = self.ops.empty_map(len(chunk.frames), shape.channels, len(rows), shape.width)
        for index, frames in enumerate(split(chunk.frames, 1)):
            frame = chunk.cropped(frames).strips
            keys_and_values = self.ops.keys_and_values(step, shape, frame)
            strips = self.ops.attend(step, keys_and_values, frame, rows, 0, self.attention_budget)
            y[index] = Chunk(frames, strips).values[0]
            del keys_and_values, strips
        return Chunk(chunk.frames, [(rows.start, y)])

    def _join(self, step: Join, skip: Skip, rows: range, chunk: Chunk) -> Chunk:
        chunk = self.ops.finished(chunk) if chunk.residual else chunk
        y, next_frame = chunk.values, range(chunk.frames.stop, chunk.frames.stop + 1)
        inputs = skip.get(step.skip_region(Region(chunk.frames, rows)).frames)
        resampled = resampled_skip(step, inputs, y.shape[1]).cropped(chunk.frames, rows)
        skip.drop_before(step.skip_region(Region(next_frame, rows)).frames.start)
        if chunk.bias is not None:
            return self.ops.finished(chunk._replace(residual=[resampled]))
        y += resampled.values
        return chunk

    def _shuffle(self, step: PixelShuffle, region: Region, chunk: Chunk) -> list[Chunk]:
        whole = pixel_shuffle(step, chunk).cropped(*region)
        return [whole.cropped(frames) for frames in split(whole.frames, self.chunk_frames)]


@dataclass
class _ConvolutionStream:
    """Computes `region` of one convolution's output."""

    ops: StripOps
    step: Convolution
    in_shape: Shape
    region: Region
    skips: tuple[Skip, ...]
    cache: FrameCache

    def outputs(self, inputs: Stream) -> Stream:
        if self.step.time.skips_first_frame:
            return self._around_first_frame(inputs)
        return self._convolved(chain(inputs, self._end_of_clip()))

    def _convolved(self, inputs: Stream) -> Stream:
        windows = filter(attrgetter("frames"), map(self._filter_input, inputs))
        outputs = map(partial(self.ops.convolve, self.step, self.region.rows), windows)
        return map(partial(_with_residual, self.skips[-1]), outputs) if self.step.ends_residual else outputs

    def _filter_input(self, chunk: Chunk) -> Chunk:
        x, chunk = self.ops.fused_input(self.step, self.in_shape, chunk, self.region.rows, self.cache)
        if self.step.starts_residual and overlap(chunk.frames, (skip := self.skips[-1]).region.frames):
            skip.chunks.append(self.ops.shortcut(self.step, chunk.cropped(*skip.region)))
        return x

    def _end_of_clip(self) -> Stream:
        """A chunk of no frames, on which a convolution that looks ahead computes its last ones."""
        if not self.cache.is_done:
            rows, (_, width, channels, _, end) = input_region(self.step, self.region, self.in_shape).rows, self.in_shape
            yield Chunk(range(end, end), [(rows.start, self.ops.empty_map(0, channels, len(rows), width))])

    def _around_first_frame(self, inputs: Stream) -> Stream:
        """The first frame is copied instead of convolved. `head` is a list, so that it can let go of its chunk."""
        head = [self.ops.finished(next(inputs))]
        if self.region.frames.start == 0:
            yield _repeated_channels(head[0].cropped(ONE_FRAME), self.step.out_channels // self.in_shape.channels)
        head = [head.pop().cropped(range(self.cache.first_input, self.in_shape.frames))]
        yield from self._convolved(filter(self._is_needed, chain(_unpacked([head]), inputs)))

    def _is_needed(self, chunk: Chunk) -> bool:
        return bool(chunk.frames) and not self.cache.is_done


def _unpacked(lists: Iterator[list[Chunk]] | list[list[Chunk]]) -> Stream:
    """Empties each list as it goes."""
    for chunks in lists:
        while chunks:
            yield chunks.pop(0)


def _with_residual(skip: Skip, chunk: Chunk) -> Chunk:
    residual = skip.get(chunk.frames)
    skip.drop_before(chunk.frames.stop)
    skip.chunks = [Chunk(waiting.frames, compacted(waiting.strips)) for waiting in skip.chunks]
    return chunk._replace(residual=residual)


def _fork(skip: Skip, chunk: Chunk) -> Chunk:
    if overlap(chunk.frames, skip.region.frames):
        skip.chunks.append(chunk.cropped(*skip.region))
    return chunk


def _repeated_channels(chunk: Chunk, copies: int) -> Chunk:
    x = torch.cat([chunk.values.movedim(1, -1)] * copies, -1).movedim(-1, 1)
    return Chunk(chunk.frames, [(chunk.first_row, x)])
