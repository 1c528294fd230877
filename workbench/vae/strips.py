"""The arithmetic of a VAE's steps, on a strip of rows of a few frames."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from jit_kernels.internal import Toolchain, conv_input, group_norm_passes
from workbench.attention import chunked_sdpa
from workbench.attention.call import describe
from workbench.attention.ops import tiled
from workbench.vae.chunks import ONE_FRAME, Chunk, Strips, empty_map, slice_rows
from workbench.vae.cost import MAX_UNMERGED_STRIPS
from workbench.vae.frame_cache import FrameCache
from workbench.vae.steps import Attention, Convolution, Norm, Shape
from workbench.vae.weights import WeightCache

_QUERY, _KEY, _VALUE = range(3)


class Toolchains(NamedTuple):
    """For each family of kernels. None runs its PyTorch reference."""

    group_norm: Toolchain | None
    conv_input: Toolchain | None


@dataclass
class StripOps:
    """Where `groups` is not 0, a method also gathers its output's GroupNorm statistics."""

    weights: WeightCache
    toolchains: Toolchains
    device: torch.device
    dtype: torch.dtype
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """Of each GroupNorm's whole input, by the layer's name."""
    partial_statistics: list[Tensor] = field(default_factory=list)
    """Of the current pass's strips so far."""

    def group_norm_input(self, step: Convolution, in_shape: Shape, strips: Strips, rows: range) -> Chunk:
        """The filter's input for output `rows`: normalised, with its halo, and with zeros above and below the image."""
        assert step.norm is not None
        top, bottom = (padded := step.padded_rows(rows)).start, padded.stop
        x = self.empty_map(1, in_shape.channels, bottom - top, in_shape.width)
        if top < 0:
            x.narrow(2, 0, -top).zero_()
        if bottom > in_shape.height:
            x.narrow(2, in_shape.height - top, bottom - in_shape.height).zero_()
        for row, strip in strips:
            self._group_norm(step.norm, strip, x.narrow(2, row - top, strip.shape[2]), silu=True)
        return Chunk(ONE_FRAME, [(rows.start, x)])

    def fused_input(
        self, step: Convolution, in_shape: Shape, chunk: Chunk, rows: range, cache: FrameCache
    ) -> tuple[Chunk, Chunk]:
        """The same for any other step, in one kernel. Also returns `chunk` with all added, for a skip connection."""
        if len(chunk.residual) > 1 or (step.upsamples_in_float32 and self.dtype == torch.float64):
            chunk = self.finished(chunk)
        x = chunk.values.float().double() if step.upsamples_in_float32 and self.dtype == torch.float64 else chunk.values
        window, upsamples = cache.advance(chunk.frames), step.upsamples_first
        padded_rows, padded_columns = step.padded_rows(rows), step.padded_columns(in_shape)
        frame_shape = len(padded_rows), len(padded_columns)
        if step.time.stacked:
            out = self.empty_map(len(window.outputs), step.time.size * in_shape.channels, *frame_shape)
        else:
            out = self.empty_map(window.length if window.outputs else 0, in_shape.channels, *frame_shape)
        if cache.values is None and window.keep_from < window.length:
            cache.values = self.empty_map(step.time.size - 1, in_shape.channels, *frame_shape)

        total = self.empty_map(*x.shape) if step.starts_residual and chunk.bias is not None else None
        residual = chunk.residual[0].values if chunk.residual else None
        scale, shift = self.weights.scale_and_shift(step.norm) if step.norm else (None, None)
        options = conv_input.Options(
            eps=step.norm.eps if step.norm else None,
            silu=step.norm is not None,
            upsample=upsamples,
            top=padded_rows.start - (chunk.first_row << upsamples),
            left=padded_columns.start,
            reflect=step.reflects,
            cached=window.cached,
            before=window.before,
            replicate=step.time.replicates,
            after=window.after,
            keep_from=window.keep_from,
        )
        operands = conv_input.Operands(x, out, chunk.bias, residual, total, scale, shift, cache.values)
        conv_input.conv_input(self.toolchains.conv_input, operands, options)
        if cache.is_done:
            cache.values = None
        block_input = chunk if total is None else Chunk(chunk.frames, [(chunk.first_row, total)])
        return Chunk(window.outputs, [(rows.start, out)]), block_input

    def convolve(self, step: Convolution, rows: range, filter_input: Chunk) -> Chunk:
        """The convolution alone, for output `rows`. Its bias is left to be added."""
        (weight, bias), x = self.weights.filter(step), filter_input.values
        stride = 2 if step.resample == "down" else 1
        padding = 0 if step.resample == "down" or step.reflects else step.kernel_size // 2
        if weight.ndim == 2:
            y = functional.linear(x.movedim(1, -1), weight).movedim(-1, 1)
        elif step.transposed:  # input row r gives rows 2r - 1 to 2r + 2, and `padding` crops those that are incomplete
            padded = step.padded_rows(rows)
            top, bottom = rows.start - (2 * padded.start - 1), 2 * padded.stop + 1 - rows.stop
            y = functional.conv_transpose2d(x, weight, stride=2, padding=(top, 1), output_padding=(top - bottom, 0))
        elif weight.ndim == 4:
            y = functional.conv2d(x, weight, None, stride, (0, padding))
        else:
            clip = x.as_strided((1, x.shape[1], len(x), *x.shape[2:]), (x.numel(), 1, x.stride(0), *x.stride()[2:]))
            y = functional.conv3d(clip, weight, None, (step.time.stride, stride, stride), (0, 0, padding))
            y = y[0].transpose(0, 1)
        y = y.contiguous(memory_format=torch.channels_last)
        return Chunk(filter_input.frames, [(filter_input.first_row, y)], bias)

    def shortcut(self, step: Convolution, chunk: Chunk) -> Chunk:
        """What the skip connection carries, from the block's input."""
        if step.shortcut is None:
            return chunk
        strips = []
        for top, strip in chunk.strips:
            x = strip.movedim(1, -1)
            if norm := step.shortcut_norm:
                x = functional.layer_norm(x, x.shape[-1:], *self.weights.get(norm.layer), norm.eps)
            strips.append((top, functional.linear(x, *self.weights.get(step.shortcut)).movedim(-1, 1)))
        return Chunk(chunk.frames, strips)

    def finished(self, chunk: Chunk, groups: int = 0) -> Chunk:
        """With its bias and its residual added, in place."""
        if chunk.bias is None:
            return chunk
        ((first_row, y),) = chunk.strips
        if not chunk.residual:
            self._epilogue(y, chunk.bias, None, groups)
        for frames, strips, *_ in chunk.residual:
            same_frames = y if frames == chunk.frames else y.narrow(0, frames.start - chunk.frames.start, len(frames))
            for top, strip in strips:
                part = same_frames if len(strips) == 1 else same_frames.narrow(2, top - first_row, strip.shape[2])
                self._epilogue(part, chunk.bias, strip, groups)
        return Chunk(chunk.frames, chunk.strips)

    def keys_and_values(self, step: Attention, shape: Shape, frame: Strips) -> tuple[Tensor, Tensor]:
        """Each is (pixels, channels), for the whole frame."""
        keys, values = (
            torch.empty(shape.height * shape.width, shape.channels, dtype=self.dtype, device=self.device) for _ in "kv"
        )
        for top, strip in frame:
            tokens = self._normalised_tokens(step.norm, strip)
            for which, out in ((_KEY, keys), (_VALUE, values)):
                weight, bias = self._projection(step, which)
                torch.addmm(bias, tokens, weight.T, out=out.narrow(0, top * shape.width, len(tokens)))
        return keys, values

    def attend(
        self,
        step: Attention,
        keys_and_values: tuple[Tensor, Tensor],
        frame: Strips,
        rows: range,
        groups: int,
        budget: int,
    ) -> Strips:
        """The step's output for these rows of one frame."""
        result = []
        for top, strip in slice_rows(frame, rows):
            attended = self._attention(step, keys_and_values, strip, budget)
            weight, bias = self.weights.get(step.output_layer)
            y = functional.linear(attended, weight).view(1, *strip.shape[2:], -1).movedim(-1, 1)
            self._epilogue(y, bias, strip, groups)
            result.append((top, y))
            del attended
        return result

    def finish_statistics(self, norm: Norm) -> None:
        """Call once every strip of the norm's input has been computed."""
        self.statistics[norm.layer] = self._merge_statistics()

    def empty_map(self, frames: int, channels: int, height: int, width: int) -> Tensor:
        return empty_map(frames, channels, height, width, self.dtype, self.device)

    def _merge_statistics(self) -> Tensor:
        pending = self.partial_statistics
        parts = pending[0] if len(pending) == 1 else torch.cat(pending, 2)
        pending.clear()
        return group_norm_passes.merge_moments(self.toolchains.group_norm, parts)

    def _group_norm(self, norm: Norm, x: Tensor, out: Tensor, *, silu: bool) -> None:
        (weight, bias), statistics = self.weights.get(norm.layer), self.statistics[norm.layer]
        group_norm_passes.apply(self.toolchains.group_norm, x, statistics, weight, bias, norm.eps, silu, out)

    def _epilogue(self, y: Tensor, bias: Tensor, residual: Tensor | None, groups: int) -> None:
        """Adds the bias and the residual to `y` in place, and gathers its statistics in the same kernel."""
        statistics = group_norm_passes.add_bias_residual(self.toolchains.group_norm, y, bias, residual, groups)
        if statistics is not None:
            self.partial_statistics.append(statistics)
            if len(self.partial_statistics) > MAX_UNMERGED_STRIPS:
                self.partial_statistics.append(self._merge_statistics()[:, :, None])

    def _attention(self, step: Attention, keys_and_values: tuple[Tensor, Tensor], strip: Tensor, budget: int) -> Tensor:
        query = functional.linear(self._normalised_tokens(step.norm, strip), *self._projection(step, _QUERY))
        q, k, v = (tensor[None, None] for tensor in (query, *keys_and_values))
        if q.is_cuda and q.shape[-1] > 256:  # past flash attention's head sizes, tiles beat the memory-efficient kernel
            return tiled(describe(q, k, v, None, 0.0, None, False), (q, k, v, None), None, False, budget)
        return chunked_sdpa(q, k, v, budget=budget)

    def _normalised_tokens(self, norm: Norm, strip: Tensor) -> Tensor:
        normalised = self.empty_map(*strip.shape)
        if norm.groups:
            self._group_norm(norm, strip, normalised, silu=False)
        else:
            operands = conv_input.Operands(strip, normalised, scale=self.weights.scale_and_shift(norm)[0])
            conv_input.conv_input(self.toolchains.conv_input, operands, conv_input.Options(norm.eps))
        return normalised.movedim(1, -1).flatten(0, 2)

    def _projection(self, step: Attention, which: int) -> tuple[Tensor, Tensor]:
        if len(step.qkv_layers) == 3:
            return self.weights.get(step.qkv_layers[which])
        weight, bias = self.weights.get(step.qkv_layers[0])
        return weight.chunk(3)[which], bias.chunk(3)[which]
