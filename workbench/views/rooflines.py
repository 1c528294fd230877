"""Pictures of memory traffic: the roofline, the rules, and counts against measurements."""

from collections.abc import Mapping, Sequence
from functools import cache

import ipywidgets as widgets
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.errors import InputError
from workbench.rooflines.counters import TOLERANCE, Counters
from workbench.rooflines.decoding import decode_step
from workbench.rooflines.gains import Gain
from workbench.tables import format_time, shortened
from workbench.traffic import RULES
from workbench.traffic.pricing import Row
from workbench.traffic.result import Summary
from workbench.views.canvas import INK, OURS, PEERS, WARNING, Picture, picture
from workbench.views.explorer import explorer

__all__: list[str] = []

_NAMED = 10
_LEAST_SHARE = 0.005
"""Of the time. Smaller ops would only stretch the axes."""
_NO_FLOPS = 2**-5
"""FLOPs a byte at which to draw what only moves bytes."""


@picture
def roofline(panels: Mapping[str, Summary]) -> Figure:
    """For each, the roofline; and beside it the ops that lose most, numbered alike."""
    figure = Figure((9, 3.5 * len(panels)))
    for part, (title, summary) in zip(figure.subfigures(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        rows = [row for row in summary.rows if row.nbytes and (row.time_us or row.floor_us)]
        if not rows:
            raise InputError(
                "there is nothing to plot: no op has both bytes and a time. A trace needs record_shapes=True."
            )
        total = sum(row.time_us or row.floor_us or 0 for row in rows)
        rows = [row for row in rows if (row.time_us or row.floor_us or 0) >= min(_LEAST_SHARE, 1 / len(rows)) * total]
        left, right = part.subplots(1, 2, width_ratios=(3, 2))
        _draw_roofs(left, summary, rows)
        _draw_losses(right, rows[:_NAMED])
        timed = rows[0].time_us is not None
        notes = ["bytes estimated"] * summary.estimated + ["not timed, so drawn at the roof"] * (not timed)
        notes += [f"roofs {summary.roofs.source.split()[0].rstrip(',')}" if summary.roofs else "no roofs"]
        part.suptitle(
            f"{shortened(title, 90)} ({'; '.join(notes)})", x=0.01, ha="left", fontweight="bold", fontsize=9.5
        )
    return figure


def _draw_roofs(axes: Axes, summary: Summary, rows: Sequence[Row]) -> None:
    times = np.array([row.time_us or row.floor_us for row in rows], float)
    nbytes = np.array([row.nbytes for row in rows], float)
    intensity = np.maximum(np.array([row.flops or 0 for row in rows], float) / nbytes, _NO_FLOPS)
    rate = intensity * nbytes / times / 1e6
    colours = [OURS if row.bound == "compute" else PEERS[1] for row in rows]
    axes.scatter(intensity, rate, 25 + 500 * times / times.sum(), colours, alpha=0.75, linewidths=0, zorder=3)
    named: list[list[int]] = []  # points that would share a place share a label
    for number in range(min(_NAMED, len(rows))):
        near = (
            group
            for group in named
            if abs(np.log([intensity[number] / intensity[group[0]], rate[number] / rate[group[0]]])).max() < 0.45
        )
        if group := next(near, None):
            group.append(number)
        else:
            named.append([number])
    for group in named:
        text = ",".join(str(number + 1) for number in group)
        axes.annotate(text, (intensity[group[0]], rate[group[0]]), (5, -11), textcoords="offset points", fontsize=8)

    ends = np.array([_NO_FLOPS / 2, max(40 * intensity.max(), 8192)])
    if roofs := summary.roofs:
        slope = roofs.bytes_per_second / 1e12
        for name, peak in roofs.flops.items():
            knee = np.clip(peak / roofs.bytes_per_second, *ends)
            axes.plot([ends[0], knee, ends[1]], slope * np.array([ends[0], knee, knee]), color=INK, linewidth=1)
            axes.annotate(
                f"{name} {peak / 1e12:.3g}",
                (ends[1], slope * knee),
                (0, 2),
                ha="right",
                textcoords="offset points",
                fontsize=8,
            )
        axes.text(
            0.02,
            0.97,
            f"{roofs.device}\n{roofs.bytes_per_second / 1e9:.0f} GB/s",
            transform=axes.transAxes,
            va="top",
            fontsize=8,
        )
    axes.set(xscale="log", yscale="log", xlim=ends, ylabel="TFLOP/s")
    axes.set_xlabel("FLOPs a byte; ops with none are drawn at 1/32")
    axes.margins(y=0.1)
    axes.grid()


def _draw_losses(axes: Axes, rows: Sequence[Row]) -> None:
    names = [f"{number}  {shortened(row.name.removeprefix('aten::'), 26)}" for number, row in enumerate(rows, start=1)]
    took = np.array([row.time_us or row.floor_us for row in rows], float)
    lost = np.array([row.lost_us or 0 for row in rows])
    scale, unit = (1e3, "ms") if took.max() >= 1e3 else (1, "µs")
    axes.barh(names, (took - lost) / scale, color=[OURS if row.bound == "compute" else PEERS[1] for row in rows])
    bars = axes.barh(names, lost / scale, left=(took - lost) / scale, color=PEERS[0])
    axes.bar_label(bars, [format_time(time) for time in took], padding=2, fontsize=7)
    axes.set_xlabel(f"{unit}: orange by memory, blue by\narithmetic, grey lost to the roof" if rows[0].bound else unit)
    axes.set(ylim=(max(len(rows), 5) - 0.5, -0.5), xlim=(0, 1.25 * took.max() / scale))


@picture
def rule_ladder(nbytes: Mapping[str, int]) -> Figure:
    """By the rule that was added last."""
    figure = Figure((9, 2.9))
    axes = figure.subplots()
    names = [f"+ {name}: {RULES[name]}" if name in RULES else name for name in nbytes]
    bars = axes.barh(names, [size / 1e6 for size in nbytes.values()], color=[PEERS[0]] + [OURS] * (len(names) - 1))
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set(xlabel="MB, counted", ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.12)
    return figure


@picture
def counted_and_measured(counters: Counters) -> Figure:
    figure = Figure((9, 0.19 * len(counters.counts) + 1.1))
    axes, names = figure.subplots(), [one.name for one in counters.counts]
    axes.axvspan(1 - TOLERANCE, 1 + TOLERANCE, color=OURS, alpha=0.1, linewidth=0, label=f"within {TOLERANCE:.0%}")
    axes.plot([one.naive / one.dram for one in counters.counts], names, "x", color=WARNING, label="naive sum")
    axes.plot([one.ours / one.dram for one in counters.counts], names, "o", ms=4, color=OURS, label="ours")
    axes.set(xscale="log", xlabel="bytes counted, over those that the DRAM counters saw", ylim=(len(names) - 0.5, -0.5))
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8])
    axes.set_title(counters.provenance, loc="left", fontweight="bold")
    axes.tick_params(axis="y", labelsize=8)
    axes.grid()
    axes.legend(loc="upper left")
    return figure


@picture
def predicted_and_measured(panels: Mapping[str, Sequence[Gain]]) -> Figure:
    figure = Figure((9, 2.3 * len(panels)))
    for axes, (source, gains) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        places = np.arange(len(gains))
        for shift, colour, label in ((-0.2, PEERS[0], "predicted"), (0.2, OURS, "measured")):
            saved = [getattr(gain, f"{label}_us") for gain in gains]
            shares = [100 * time / gain.before_us for time, gain in zip(saved, gains, strict=True)]
            bars = axes.barh(places + shift, shares, 0.4, color=colour, label=label)
            axes.bar_label(bars, list(map(format_time, saved)), padding=3, fontsize=8)
        axes.set_yticks(places, [f"{gain.title}\n{', '.join(gain.functions)}" for gain in gains], fontsize=8)
        axes.set(xlabel="time that wb.patch saves, % of the stock model's", ylim=(len(gains) - 0.5, -0.5))
        axes.set_title(source, loc="left", fontweight="bold")
        axes.margins(x=0.15)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@picture
def _bytes_by_op(rows: Sequence[Row]) -> Figure:
    figure = Figure((9, 3))
    axes, largest = figure.subplots(), sorted(rows, key=lambda row: -(row.naive_bytes or 0))[:8]
    names = [shortened(row.name.removeprefix("aten::"), 30) for row in largest]
    axes.barh(names, [(row.naive_bytes or 0) / 1e6 for row in largest], color="#e4e7eb", label="naive sum")
    axes.barh(names, [(row.nbytes or 0) / 1e6 for row in largest], 0.5, color=OURS, label="with these rules")
    axes.set(
        xlabel=f"MB, counted: {sum(row.nbytes or 0 for row in rows) / 1e6:.2f} in all", ylim=(len(names) - 0.5, -0.5)
    )
    axes.legend(loc="lower right")
    return figure


def rule_explorer() -> widgets.VBox:
    step = cache(decode_step)

    def draw(cached: int, **rules: bool) -> Picture:
        return _bytes_by_op(step(cached=cached).without(*(rule for rule, on in rules.items() if not on)).rows)

    cached = widgets.IntSlider(1024, 256, 4096, 256, description="cached", continuous_update=False)
    boxes = {rule: widgets.Checkbox(True, description=rule, indent=False, layout={"width": "8.5em"}) for rule in RULES}
    return explorer(draw, cached=cached, **boxes)
