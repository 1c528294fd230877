"""A decoder or an encoder as a list of steps. A step names its layers, and holds no weights.

Activation i is the input of step i: a feature map, and inside a residual block also the skip connection's map.
An image is a video of one frame.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jit_kernels import cdiv


class Shape(NamedTuple):
    """The shape of one image's or one clip's activation."""

    height: int
    width: int
    channels: int
    skip_channels: int = 0
    frames: int = 1

    @property
    def row_elements(self) -> int:
        """Of one frame, with the skip connection's."""
        return self.width * (self.channels + self.skip_channels)

    @property
    def elements(self) -> int:
        return self.frames * self.height * self.row_elements


class Region(NamedTuple):
    """Part of an activation, at its full width."""

    frames: range
    rows: range


class Modulation(NamedTuple):
    """A norm's shift and scale: rows `row` and `row + 1` of a layer's table, to which a timestep embedding is added."""

    embedder: str
    table_layer: str
    row: int


@dataclass(frozen=True)
class Norm:
    layer: str
    groups: int
    """A GroupNorm's groups, or 0 for a norm over each pixel's channels."""
    eps: float
    modulation: Modulation | None = None


class TimeKernel(NamedTuple):
    """What a convolution does along the frames."""

    size: int = 1
    lookahead: int = 0
    """How many of those frames come after the output's. It is 0 in a causal convolution."""
    stride: int = 1
    replicates: bool = False
    """Whether the clip is padded with copies of its first and last frames. Otherwise it is with zeros."""
    skips_first_frame: bool = False
    """Wan resamples time from the second frame on. The first is copied to the output, once for each of its copies."""
    stacked: bool = False
    """Whether it runs as a 2-D convolution, on frames that are stacked along the channels."""


class _Pointwise:
    """A step's geometry, where it has no other. Rows and frames outside the map are padding."""

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def input_rows(self, rows: range) -> range:
        return rows

    def input_frames(self, frames: range) -> range:
        return frames


@dataclass(frozen=True)
class Convolution(_Pointwise):
    """In order: a norm and SiLU, resampling, the convolution itself, and the residual add."""

    layer: str
    out_channels: int
    kernel_size: int
    norm: Norm | None = None
    resample: Literal["up", "down"] | None = None
    time: TimeKernel = TimeKernel()  # noqa: RUF009
    reflects: bool = False
    """Whether rows and columns are padded by reflection. Otherwise they are with zeros."""
    starts_residual: bool = False
    """Whether its input becomes the skip connection, through a LayerNorm and a 1×1 convolution if those are named."""
    shortcut_norm: Norm | None = None
    shortcut: str | None = None
    ends_residual: bool = False
    """Whether the skip connection is added to its output."""
    upsamples_in_float32: bool = False
    """Qwen-Image and Wan do, which rounds a float64 input."""
    transposed: bool = False
    """Whether its upsampling and its 3×3 filter run as one transposed 4×4 convolution, with 4/9 of the FLOPs."""

    def output_shape(self, shape: Shape) -> Shape:
        height, width = (2 * n if self.resample == "up" else n // 2 if self.resample else n for n in shape[:2])
        skip_channels = self.out_channels if self.starts_residual else 0
        return Shape(height, width, self.out_channels, skip_channels, cdiv(shape.frames, self.time.stride))

    def padded_rows(self, rows: range) -> range:
        """The rows of the filter's input for these output rows, after any upsampling that is a step of its own."""
        if self.resample == "down":
            return range(2 * rows.start, 2 * rows.stop + 1)
        if self.transposed:  # it cannot crop less from the top of its result than from the bottom
            needed = self.input_rows(rows)
            return range(needed.start - (rows.start % 2 > rows.stop % 2), needed.stop)
        return range(rows.start - self.kernel_size // 2, rows.stop + self.kernel_size // 2)

    def padded_columns(self, shape: Shape) -> range:
        """Likewise, but for zeros on both sides, which the convolution library adds."""
        if self.reflects:
            return range(-(self.kernel_size // 2), shape.width + self.kernel_size // 2)
        return range(2 * shape.width if self.upsamples_first else shape.width + (self.resample == "down"))

    @property
    def upsamples_first(self) -> bool:
        return self.resample == "up" and not self.transposed

    def input_rows(self, rows: range) -> range:
        if self.resample == "up":
            return _before_upsampling(range(rows.start - self.kernel_size // 2, rows.stop + self.kernel_size // 2), 2)
        return self.padded_rows(rows)

    def input_frames(self, frames: range) -> range:
        size, lookahead, stride = self.time[:3]
        return range(stride * frames.start + lookahead + 1 - size, stride * (frames.stop - 1) + lookahead + 1)


@dataclass(frozen=True)
class Attention(_Pointwise):
    """A norm, single-head attention over all pixels of a frame, and the residual add."""

    norm: Norm
    qkv_layers: tuple[str, ...]
    """Three projections, or one that is fused."""
    output_layer: str


@dataclass(frozen=True)
class PixelShuffle(_Pointwise):
    """Spreads each pixel's channels over `frames` × `side` × `side` pixels. The first frame keeps only its last one."""

    frames: int
    side: int
    channels_outermost: bool = True
    """Whether the channels are ordered as (channel, frame, row, column). Otherwise the channel comes last."""

    def output_shape(self, shape: Shape) -> Shape:
        channels, frames = shape.channels // (self.frames * self.side**2), (shape.frames - 1) * self.frames + 1
        return Shape(shape.height * self.side, shape.width * self.side, channels, frames=frames)

    def input_rows(self, rows: range) -> range:
        return _before_upsampling(rows, self.side)

    def input_frames(self, frames: range) -> range:
        return range(cdiv(frames.start, self.frames), cdiv(frames.stop - 1, self.frames) + 1)


@dataclass(frozen=True)
class Fork(_Pointwise):
    """Keeps its input for the next `Join`."""


@dataclass(frozen=True)
class Join(_Pointwise):
    """Adds the `Fork`'s input, resampled with no weights by `frames` in time and by `side` in space."""

    method: Literal["repeat_interleave", "repeat", "mean"]
    """The first two copy channels as those torch functions do, before a pixel shuffle. "mean" is Wan's AvgDown3D."""
    frames: int
    side: int

    def skip_region(self, region: Region) -> Region:
        """What it reads of the `Fork`'s input."""
        frames, rows = region
        if self.method == "mean":
            frames = range(self.frames * (frames.start - 1) + 1, self.frames * (frames.stop - 1) + 1)
            return Region(frames, range(self.side * rows.start, self.side * rows.stop))
        shuffle = PixelShuffle(self.frames, self.side)
        return Region(shuffle.input_frames(frames), shuffle.input_rows(rows))


Step = Convolution | Attention | PixelShuffle | Fork | Join


def activation_shapes(steps: tuple[Step, ...], input_shape: Shape) -> list[Shape]:
    """The input's shape, and then that of each step's output."""
    shapes = [input_shape]
    for step in steps:
        shapes.append(step.output_shape(shapes[-1]))
    return shapes


def input_region(step: Step, region: Region, in_shape: Shape) -> Region:
    """What a step reads to compute `region`, with its halo and without padding."""
    rows = range(in_shape.height) if isinstance(step, Attention) else step.input_rows(region.rows)
    return Region(
        overlap(step.input_frames(region.frames), range(in_shape.frames)), overlap(rows, range(in_shape.height))
    )


def opens_skip(step: Step) -> bool:
    return isinstance(step, Fork) or (isinstance(step, Convolution) and step.starts_residual)


def closes_skip(step: Step) -> bool:
    return isinstance(step, Join) or (isinstance(step, Convolution) and step.ends_residual)


def for_one_frame(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Without what only later frames need: filter taps that would meet zeros, and Wan's resampling of time."""
    kept: list[Step] = []
    skipped = False
    for step in steps:
        if isinstance(step, Convolution):
            if not (skipped := step.time.skips_first_frame):
                kept.append(step if step.time.replicates else replace(step, time=TimeKernel()))
        elif not (skipped and isinstance(step, PixelShuffle)):
            kept.append(step)
    return tuple(kept)


def with_time_kernel(step: Step, **changes: int) -> Step:
    if isinstance(step, Convolution) and step.time.size > 1:
        return replace(step, time=step.time._replace(**changes))  # type: ignore[arg-type]
    return step


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def split(whole: range, size: int) -> list[range]:
    return [whole[first : first + size] for first in range(0, len(whole), size)]


def _before_upsampling(rows: range, factor: int) -> range:
    return range(rows.start // factor, cdiv(rows.stop, factor))
