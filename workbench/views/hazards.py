"""Pictures of schedules: timelines, and what turning tracking off gains."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import ipywidgets as widgets
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from workbench.errors import InputError
from workbench.hazards import Analysis, Schedule, analyse
from workbench.hazards.analysis import MODES
from workbench.hazards.commands import Stream
from workbench.hazards.races import Race
from workbench.hazards.simulation import Timeline
from workbench.overlaps.records import PublishedCase
from workbench.tables import format_time, printable, shortened
from workbench.views.canvas import INK, OURS, PEERS, SERIES, WARNING, Picture, picture
from workbench.views.explorer import explorer

if TYPE_CHECKING:
    from workbench.hazards.replaying.comparison import Replay

__all__: list[str] = []

_MOST_STREAMS, _MOST_OPTIONS = 64, 200


def gantt(analysis: Analysis, window_us: tuple[float, float] | None = None) -> Picture:
    """Tracked above untracked. Kernels that race without tracking are red."""
    timelines = {MODES[mode]: analysis.timelines[mode] for mode in ("tracked", "untracked")}
    return _gantt(timelines, analysis.races_if_untracked, window_us)


@picture
def _gantt(timelines: Mapping[str, Timeline], races: Sequence[Race], window_us: tuple[float, float] | None) -> Figure:
    bars = next(iter(timelines.values())).bars()
    streams = {
        stream: row
        for row, stream in enumerate(sorted({bar.stream for bar in bars}, key=lambda s: (isinstance(s, str), s)))
    }
    if not 0 < len(streams) <= _MOST_STREAMS:
        raise InputError(f"a chart shows 1 to {_MOST_STREAMS} streams with kernels, and this has {len(streams)}.")
    figure = Figure((9, len(timelines) * (0.55 + 0.17 * max(4, len(streams))) + 0.6))
    grid = figure.subplots(len(timelines), sharex=True)
    kinds = list(dict.fromkeys(bar.name.rstrip("0123456789 _") for bar in bars))
    colours = {kind: SERIES[place % len(SERIES)] for place, kind in enumerate(kinds)}
    racing = {command for race in races for command in (race.first_command, race.second_command)}
    for axes, (title, timeline) in zip(grid, timelines.items(), strict=True):
        _draw_bars(axes, timeline, streams, colours, racing if title == MODES["untracked"] else set())
        axes.set_title(f"{title}: {format_time(timeline.makespan_us)}, simulated", loc="left", fontweight="bold")
    start, end = window_us or (0, max(timeline.makespan_us for timeline in timelines.values()) or 1)
    grid[-1].set(xlim=(start / 1e3, end / 1e3), xlabel="ms")
    handles = [PolyCollection([], color=colour) for colour in list(colours.values())[: len(SERIES)]]
    figure.legend(
        handles, [shortened(printable(kind), 16) for kind in kinds[: len(handles)]], ncols=6, loc="outside upper right"
    )
    told = [f"{race.kind}: {race.first} and {race.second}. To mend it: {race.mend}" for race in races[:1]]
    text = f"Race, {printable(shortened(told[0], 130))}." if told else "No race without tracking."
    figure.supxlabel(text, fontsize=8.5, color=WARNING if told else INK)
    return figure


def _draw_bars(
    axes: Axes, timeline: Timeline, rows: Mapping[Stream, int], colours: Mapping[str, str], racing: set[int]
) -> None:
    bars = timeline.bars()
    corners = [
        [
            (time / 1e3, rows[bar.stream] + side)
            for time, side in ((bar.start_us, -0.4), (bar.start_us, 0.4), (bar.end_us, 0.4), (bar.end_us, -0.4))
        ]
        for bar in bars
    ]
    faces = [WARNING if bar.command in racing else colours[bar.name.rstrip("0123456789 _")] for bar in bars]
    axes.add_collection(
        PolyCollection(corners, facecolors=faces, edgecolors="white", linewidths=0.3 * (len(bars) < 500))
    )
    axes.set_yticks(range(len(rows)), [shortened(printable(stream), 16) for stream in rows], fontsize=7.5)
    axes.set(ylim=(len(rows) - 0.5, -0.5), ylabel="stream")


@picture
def tracking_gains(published: PublishedCase, source: str, replay: "Replay") -> Figure:
    """The published gains beside ours."""
    times = {f"{name}: published, on an {published.device}": pair for name, pair in published.milliseconds.items()}
    times["our illustration: simulated"] = replay.tracked.simulated_us, replay.untracked.simulated_us
    times[
        f"our illustration, tracking imposed with events:\n{source}"
        if "Apple" not in replay.device
        else f"our illustration:\n{source}"
    ] = (
        replay.tracked.time.median,
        replay.untracked.time.median,
    )
    figure = Figure((9, 2.4))
    axes, colours = figure.subplots(), [PEERS[0]] * len(published.milliseconds) + [PEERS[1], OURS]
    bars = axes.barh(list(times), [100 * (1 - after / before) for before, after in times.values()], color=colours)
    axes.bar_label(bars, fmt="%.1f%%", padding=3)
    axes.set(xlabel="time saved without tracking, %", ylim=(len(times) - 0.5, -0.5))
    axes.margins(x=0.12)
    return figure


@picture
def simulated_and_measured(source: str, replays: Sequence["Replay"]) -> Figure:
    figure = Figure((9, 0.5 * len(replays) + 1))
    axes = figure.subplots()
    for shift, name, colour in ((-0.2, "tracked", PEERS[0]), (0.2, "untracked", OURS)):
        modes, places = [getattr(replay, name) for replay in replays], [row + shift for row in range(len(replays))]
        axes.barh(places, [mode.time.median / 1e3 for mode in modes], 0.38, color=colour, label=f"{name}, measured")
        axes.plot(
            [mode.simulated_us / 1e3 for mode in modes],
            places,
            "|",
            ms=12,
            mew=2,
            color=INK,
            label="simulated" if shift > 0 else None,
        )
    axes.set_yticks(range(len(replays)), [replay.title for replay in replays])
    axes.set(xlabel="makespan, ms", ylim=(len(replays) - 0.5, -0.5))
    axes.set_title(source, loc="left", fontweight="bold")
    axes.legend(loc="lower right")
    return figure


def schedule_explorer(schedule: Schedule, window_us: tuple[float, float] | None = None) -> widgets.VBox:
    """Remove a wait, or split buffers."""

    def draw(removed: int, **split: bool) -> Picture:
        analysis, chosen = analyse(schedule.without(*filter(None, [removed]))), [name for name in split if split[name]]
        names = [memories[int(name)] for name in chosen]
        title = f"tracked, with {shortened(printable(', '.join(names)), 50)} split" if names else MODES["tracked"]
        timelines = {title: analysis.tracked_with(names), MODES["untracked"]: analysis.timelines["untracked"]}
        return _gantt(timelines, analysis.races_if_untracked, window_us)

    waits = [(number, one) for number, one in enumerate(schedule.commands, start=1) if one.kind.startswith("wait")]
    options = [(f"{number}: stream {one.stream} waits for {one.name}", number) for number, one in waits[:_MOST_OPTIONS]]
    memories = [*schedule.heaps, *(name for name, buffer in schedule.buffers.items() if not buffer.heap)][:8]
    boxes = {
        str(place): widgets.Checkbox(False, description=f"split {name}", indent=False, layout={"width": "10em"})
        for place, name in enumerate(memories)
    }
    return explorer(draw, removed=widgets.Dropdown(options=[("nothing", 0), *options], description="remove"), **boxes)
