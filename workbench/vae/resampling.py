"""Moves values between the channels of a feature map and its pixels or frames. Nothing here has weights."""

import torch
from torch import Tensor

from workbench.vae.chunks import Chunk
from workbench.vae.steps import Join, PixelShuffle


def pixel_shuffle(step: PixelShuffle, chunk: Chunk) -> Chunk:
    """The first frame's extra copies get negative indices, and are for the caller to crop."""
    return _shuffled(step, chunk, chunk.values.movedim(1, -1))


def resampled_skip(step: Join, skip: list[Chunk], channels: int) -> Chunk:
    """What a `Join` adds to a map of `channels`, from the part of the `Fork`'s input that `skip_region` gives."""
    frames, first_row = range(skip[0].frames.start, skip[-1].frames.stop), skip[0].first_row
    parts = [chunk.values.movedim(1, -1) for chunk in skip]
    if step.method != "mean":
        x = parts[0] if len(parts) == 1 else torch.cat(parts)
        copies = channels * step.frames * step.side**2 // x.shape[-1]
        repeated = x.expand(copies, *x.shape).movedim(0, -1 if step.method == "repeat_interleave" else -2)
        return _shuffled(PixelShuffle(step.frames, step.side), Chunk(frames, skip[0].strips), repeated)

    if frames.start == 0 and step.frames > 1:
        parts.insert(0, parts[0].new_zeros(step.frames - 1, *parts[0].shape[1:]))
    x, side = parts[0] if len(parts) == 1 else torch.cat(parts), step.side
    x = x.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    x = x.unflatten(0, (-1, step.frames)).permute(0, 2, 4, 6, 1, 3, 5)
    mean = x.reshape(*x.shape[:3], channels, -1).mean(-1).movedim(-1, 1)
    last = (frames.stop - 1) // step.frames
    return Chunk(range(last + 1 - len(mean), last + 1), [(first_row // side, mean)])


def as_patches(pixels: Tensor, side: int) -> Tensor:
    """A view of `(frames, C, H, W)` as `(frames, C, side, side, H / side, W / side)`, with the column before the row.

    That is the order of the channels where Wan 2.2 and LTX patchify a video.
    """
    return pixels.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 1, 5, 3, 2, 4)


def _shuffled(step: PixelShuffle, position: Chunk, x: Tensor) -> Chunk:
    """`x` is `(frames, H, W, ...)`, and lies where `position` does."""
    frames, height, width = x.shape[:3]
    if step.channels_outermost:
        x = x.reshape(frames, height, width, -1, step.frames, step.side, step.side).movedim(3, -1)
    else:
        x = x.reshape(frames, height, width, step.frames, step.side, step.side, -1)
    x = _contiguous(x.permute(0, 3, 1, 4, 2, 5, 6)).view(
        frames * step.frames, height * step.side, width * step.side, -1
    )
    first = (position.frames.start - 1) * step.frames + 1
    return Chunk(range(first, first + len(x)), [(position.first_row * step.side, x.movedim(-1, 1))])


def _contiguous(x: Tensor) -> Tensor:
    """torch's strided copy is bound by the index arithmetic of each element, so this makes the elements wider."""
    if x.stride(-1) > 1:  # gathers each value once, however often it is repeated
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())].contiguous().expand_as(x)
    is_aligned = not any(count * x.itemsize % 8 for count in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return x.view(torch.int64).contiguous().view(x.dtype) if is_aligned and x.stride(-1) == 1 else x.contiguous()
