"""The result of a benchmark: median times with confidence intervals, bandwidths and speedups."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench._util.tables import Table, TableDisplay, ellipsize, format_count, format_time

CONFIDENCE = 0.95
DEFAULT_ROUNDS = 15
MIN_ROUNDS = 6
"""With fewer samples, not even their whole range holds the median with that confidence."""
_ABOVE_THE_CEILING = 1.15  # a kernel that mostly reads is a little faster than a copy


def is_emulator(backend: str) -> bool:
    """Whether a back end's name, or several joined, has an emulator in it: ours, or Triton's interpreter."""
    return "emulate" in backend


@dataclass(frozen=True)
class Estimate:
    """A median time and its 95% confidence interval, in microseconds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        """Estimates the median from samples, by order statistics, which assume no distribution and allow ties."""
        ordered, n = sorted(samples), len(samples)
        trim = 0
        while 2 * sum(math.comb(n, k) for k in range(trim + 2)) / 2**n <= 1 - CONFIDENCE:
            trim += 1
        return cls(statistics.median(ordered), ordered[trim], ordered[-1 - trim])

    def overlaps(self, other: "Estimate") -> bool:
        """Whether the two intervals overlap, in which case the difference counts as noise."""
        return self.low <= other.high and other.low <= self.high

    def __str__(self) -> str:
        scale, unit = (1e3, "ms") if self.median >= 1e3 else (1, "µs")
        return f"{self.median / scale:.4g} {unit} ({self.low / scale:.4g}–{self.high / scale:.4g})"


@dataclass(frozen=True)
class Timing:
    """The measurements of one candidate in a benchmark."""

    name: str
    backend: str
    """The jit_kernels back end that really ran, or "torch" if none did."""
    time: Estimate
    """The device time of one call."""
    host_us: float | None
    """The time that the Python call took to return, in microseconds; None on the CPU."""
    host_bound: bool
    """Whether the device had to wait for the host, which makes `time` an upper bound."""
    peak_bytes: int
    """The peak of live tensors during one call, above the inputs."""
    ulps: float
    """The largest error that the check found."""
    too_fast: bool = False
    """Whether `time` is too short even to write the outputs, so that the work cannot have been done in it."""
    emulator: str | None = None
    """If `backend` is "emulate", which emulator that was: "ptx" or "source"."""

    @property
    def emulated(self) -> bool:
        """Whether it ran in the emulator, whose time says nothing about a GPU's."""
        return is_emulator(self.backend)

    @property
    def is_ranked(self) -> bool:
        """Whether its time can be compared with others: it is neither `emulated` nor `too_fast`."""
        return not (self.emulated or self.too_fast)


@dataclass(frozen=True)
class Benchmark(TableDisplay):
    """The result of `wb.bench`: a timing for each candidate, and for a copy of the same bytes."""

    title: str
    device: str
    nbytes: int
    """The fewest bytes that one call must read and write."""
    ceiling: Estimate | None
    """The time of a plain copy that moves `nbytes`; None with `ceiling=False`."""
    timings: tuple[Timing, ...]
    rounds: int
    checked_against: str
    """What the candidates were compared with: the reference in float64, or the first candidate."""
    flops: int = 0
    """The FLOPs of the reference's matmuls, convolutions and attention."""
    compute_us: float | None = None
    """The time of those FLOPs at the device's measured peak; None if that was not measured."""
    fresh_rounds: int | None = None
    """How many of the rounds had input values that no candidate had seen; None in results that do not say."""

    @property
    def compute_bound(self) -> bool:
        """Whether the FLOPs take longer than the copy, and so set the ceiling."""
        return self.ceiling is not None and (self.compute_us or 0) > self.ceiling.median

    @property
    def ceiling_us(self) -> float:
        """The shortest time that the device allows: that of the copy, or of the FLOPs if they take longer."""
        if self.ceiling is None:
            raise ValueError(f"{self.title} was measured with ceiling=False.")
        return max(self.ceiling.median, self.compute_us or 0)

    def __getitem__(self, name: str) -> Timing:
        """Returns the timing of the candidate of that name."""
        return {timing.name: timing for timing in self.timings}[name]

    def gigabytes_per_second(self, name: str) -> float:
        """Returns a candidate's effective bandwidth: `nbytes` over its median time, in GB/s."""
        return self.nbytes / self[name].time.median / 1e3

    def teraflops_per_second(self, name: str) -> float:
        """Returns `flops` over a candidate's median time, in TFLOP/s."""
        return self.flops / self[name].time.median / 1e6

    def share(self, name: str) -> float:
        """Returns a candidate's speed as a fraction of the ceiling: 1.0 is as fast as the copy, or the peak FLOP/s."""
        return self.ceiling_us / self[name].time.median

    def speedup(self, name: str, over: str) -> float:
        """Returns how many times as fast candidate `name` is as candidate `over`, by their median times."""
        return self[over].time.median / self[name].time.median

    def verdict(self, name: str) -> str:
        """Says in words how a candidate compares with the fastest, or that the difference is within noise."""
        if self[name].emulated:
            return "emulated: no verdict"
        if self[name].too_fast:
            return "too fast to be true"
        ranked = [timing for timing in self.timings if timing.is_ranked]
        if len(ranked) == 1 < len(self.timings):
            return "nothing to compare with"
        best = min(ranked, key=lambda timing: timing.time.median)
        if name == best.name:
            return "fastest"
        if self[name].time.overlaps(best.time):
            return f"same as {best.name}, within noise"
        return f"{self.speedup(best.name, over=name):.2f}× the time of {best.name}"

    def table(self) -> Table:
        """Lists each candidate's time, bandwidth, peak memory, error and verdict."""
        rows = list(map(self._row, self.timings))
        notes = [f"Medians of {self.rounds} rounds with cold caches; checked against {self.checked_against}."]
        if self.ceiling and not all(timing.emulated for timing in self.timings):
            copy = f"a copy moves the same {self.nbytes / 1e6:.4g} MB in {self.ceiling}"
            if self.compute_us and self.compute_bound:
                peak = f"{self.flops / self.compute_us / 1e6:.4g} TFLOP/s"
                work = f"{format_count(self.flops)}FLOP take {format_time(self.compute_us)}"
                notes.append(f"Ceiling: compute-bound. {work} at a large matmul's measured {peak}; {copy}.")
            else:
                notes.append(f"Ceiling: {copy}.")
        title = f"{self.title}, on {self.device}"
        return Table(title, list(rows[0]), [list(row.values()) for row in rows], [*notes, *self.caveats()])

    def caveats(self) -> list[str]:
        """Says what a reader must know before trusting these times, in a sentence each."""

        def is_above_ceiling(timing: Timing) -> bool:
            return bool(self.ceiling) and timing.is_ranked and self.ceiling_us > _ABOVE_THE_CEILING * timing.time.high

        above = (
            "Above the ceiling, so it does fewer FLOPs than the reference, or in a narrower dtype. Pass flops"
            if self.compute_bound
            else "Above the ceiling, so it moves fewer bytes than were counted, as a lookup does. Pass nbytes"
        )
        cases: dict[str, Callable[[Timing], bool]] = {
            "The emulator's time says nothing about a GPU's, and is not shown": lambda timing: timing.emulated,
            "Too short even to write the outputs, so the result is cached or the work put off": lambda t: t.too_fast,
            "The device waited for the host, so its time is an upper bound": lambda timing: timing.host_bound,
            above: is_above_ceiling,
        }
        names = {text: ", ".join(timing.name for timing in filter(case, self.timings)) for text, case in cases.items()}
        caveats = [f"{text} ({ellipsize(listed, 120)})." for text, listed in names.items() if listed]
        if self.fresh_rounds == 0:
            caveats.append("make_inputs returns the same values every time, so a cache of them would go unnoticed.")
        elif self.fresh_rounds is not None and self.fresh_rounds < self.rounds:
            caveats.append(f"To save time, only {self.fresh_rounds} of the rounds had new input values.")
        return caveats

    def _row(self, timing: Timing) -> dict[str, str]:
        name = timing.name
        speed = {
            "device time (95% interval)": str(timing.time),
            "host µs": "" if timing.host_us is None else f"{timing.host_us:.0f}",
        }
        if self.ceiling:
            speed["GB/s"] = f"{self.gigabytes_per_second(name):.4g}"
        if self.flops:
            speed["TFLOP/s"] = f"{self.teraflops_per_second(name):.4g}"
        if self.ceiling:
            speed["% of ceiling"] = f"{100 * self.share(name):.1f}"
        return {
            "": name,
            "back end": timing.backend + (f" ({timing.emulator})" if timing.emulator else ""),
            **(dict.fromkeys(speed, "") if timing.emulated else speed),
            "peak MiB": f"{timing.peak_bytes / 2**20:.1f}",
            "ulps": f"{timing.ulps:.2g}",
            "verdict": self.verdict(name),
        }
