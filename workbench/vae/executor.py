"""Runs a plan on one image or clip."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from workbench.vae.chunks import ONE_FRAME, Chunk, Source, Strips, compacted, slice_rows
from workbench.vae.cost import Job, Pass, norm_at
from workbench.vae.frame_cache import FrameCache
from workbench.vae.network import Network
from workbench.vae.planning import Plan
from workbench.vae.resampling import as_patches
from workbench.vae.steps import Attention, Convolution, Region, input_region, overlap, split
from workbench.vae.streams import Streams
from workbench.vae.strips import StripOps


class Stored(NamedTuple):
    """An activation that is kept from one pass to the next."""

    frames: range
    main: Strips
    skip: Strips

    def read(self, region: Region) -> Chunk:
        return Chunk(self.frames, self.main).cropped(*region)


class Executor:
    def __init__(
        self, network: Network, job: Job, plan: Plan, ops: StripOps, on_progress: Callable[[float], object]
    ) -> None:
        """`on_progress` gets the predicted seconds of each finished chunk."""
        self.network, self.job, self.plan, self.ops, self.on_progress = network, job, plan, ops, on_progress

    def run(self, x: Tensor, out: Tensor) -> None:
        """Both are `(frames, channels, height, width)`, on any device."""
        segments, last = split(range(len(out)), self.plan.segment_frames), len(self.job.steps)
        is_video = self.job.is_video
        for segment in segments:
            stored, source = Stored(segment, [], []), Source(0, partial(self._read_input, x), [])
            for pass_ in self.plan.passes:
                frames = self._needed(pass_.stop, last, Region(segment, range(1))).frames if is_video else segment
                result = Stored(frames, [], [])
                self._run_pass(pass_, source, stored, result, out, pass_.seconds / len(segments))
                if pass_.stores_output:
                    stored, source = result, Source(pass_.stop, result.read, result.skip)
                if (norm := norm_at(self.job.steps, pass_.stop)) and norm.groups:
                    self.ops.finish_statistics(norm)
                self.ops.weights.clear()

    def _run_pass(
        self, pass_: Pass, source: Source, stored: Stored, result: Stored, out: Tensor, seconds: float
    ) -> None:
        step, shape = self.job.steps[pass_.start], self.job.shapes[pass_.stop]
        groups = norm.groups if (norm := norm_at(self.job.steps, pass_.stop)) else 0
        seconds_per_row = seconds / (len(result.frames) * shape.height)
        if isinstance(step, Attention) and not self.job.is_video:  # all strips share its keys and values
            keys_and_values, budget = self.ops.keys_and_values(step, shape, stored.main), self.plan.attention_budget
            for rows in split(range(shape.height), pass_.strip_rows):
                result.main.extend(self.ops.attend(step, keys_and_values, stored.main, rows, groups, budget))
                _free_rows(stored, rows.stop)
                self.on_progress(seconds_per_row * len(rows))
            return

        streams = Streams(self.job, self.ops, source, self.plan.chunk_frames, self.plan.attention_budget)
        for rows in split(range(shape.height), pass_.strip_rows):
            if self.job.has_group_norms:
                chunk, skip = self._group_norm_rows(source, pass_.stop, rows)
                self._keep(pass_, self.ops.finished(chunk, groups), result, out)
                if pass_.stores_output:
                    # A view of a stored strip costs nothing. A view of a recomputed one would keep its halo alive.
                    result.skip.extend(skip if pass_.stop == pass_.start + 1 else compacted(skip))
                self.on_progress(seconds_per_row * len(rows))
                del chunk, skip
            else:
                for chunk in map(self.ops.finished, streams.compute(pass_.stop, Region(result.frames, rows))):
                    self._keep(pass_, chunk, result, out)
                    self.on_progress(seconds_per_row * len(rows) * len(chunk.frames))
                    del chunk
            if pass_.stores_output:
                next_row = Region(result.frames, range(rows.stop, rows.stop + 1))
                _free_rows(stored, self._needed(pass_.start, pass_.stop, next_row).rows.start)

    def _group_norm_rows(self, source: Source, index: int, rows: range) -> tuple[Chunk, Strips]:
        """Those rows of an image's activation `index`, and its skip connection's map.

        GroupNorms make for many short passes, whose time is mostly the host's. A stream would add half to that.
        """
        if index == source.position:
            return source.read(Region(ONE_FRAME, rows)), source.skip
        ops, step, in_shape = self.ops, self.job.steps[index - 1], self.job.shapes[index - 1]
        assert isinstance(step, Convolution)  # attention has a pass of its own
        chunk, skip = self._group_norm_rows(source, index - 1, overlap(step.input_rows(rows), range(in_shape.height)))
        if step.norm:
            x = ops.group_norm_input(step, in_shape, (chunk := ops.finished(chunk)).strips, rows)
        else:
            x, chunk = ops.fused_input(step, in_shape, chunk, rows, FrameCache(step, ONE_FRAME, 1, 1))
        residual = [Chunk(ONE_FRAME, list(slice_rows(skip, rows)))] if step.ends_residual else ()
        skip = ops.shortcut(step, chunk.cropped(ONE_FRAME, rows)).strips if step.starts_residual else []
        del chunk
        _, strips, bias, _ = ops.convolve(step, rows, x)
        return Chunk(ONE_FRAME, strips, bias, residual), skip

    def _needed(self, start: int, stop: int, region: Region) -> Region:
        """What a region of activation `stop` needs of activation `start`."""
        for index in reversed(range(start, stop)):
            region = input_region(self.job.steps[index], region, self.job.shapes[index])
        return region

    def _read_input(self, x: Tensor, region: Region) -> Chunk:
        (frames, rows), shape, side = region, self.job.input_shape, self.network.input_patch
        values = self.ops.empty_map(len(frames), shape.channels, len(rows), shape.width)
        pixels = x[frames.start : frames.stop, :, side * rows.start : side * rows.stop]
        values.unflatten(1, (-1, side, side)).copy_(as_patches(pixels, side))
        if self.network.before:
            self.network.before(values)
        return Chunk(frames, [(rows.start, values)])

    def _write_output(self, chunk: Chunk, out: Tensor) -> None:
        values, side, top = chunk.values, self.network.output_patch, chunk.first_row
        if self.network.after:
            self.network.after(values)
        pixels = out[chunk.frames.start : chunk.frames.stop, :, side * top : side * (top + values.shape[2])]
        as_patches(pixels, side).copy_(values.unflatten(1, (-1, side, side)))

    def _keep(self, pass_: Pass, chunk: Chunk, result: Stored, out: Tensor) -> None:
        if pass_.stop == len(self.job.steps):
            self._write_output(chunk, out)
        elif pass_.stores_output and self.job.is_video:
            self._store_frames(chunk, result)
        elif pass_.stores_output:
            result.main.extend(chunk.strips)

    def _store_frames(self, chunk: Chunk, result: Stored) -> None:
        values = chunk.values
        if chunk.frames.start == result.frames.start:
            result.main.append((chunk.first_row, self.ops.empty_map(len(result.frames), *values.shape[1:])))
        Chunk(result.frames, result.main[-1:]).cropped(chunk.frames).values.copy_(values)


def _free_rows(stored: Stored, first_needed: int) -> None:
    for strips in (stored.main, stored.skip):
        while strips and strips[0][0] + strips[0][1].shape[2] <= first_needed:
            del strips[0]
