"""The `transpose` notebook's plot."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from workbench._util.tables import format_time
from workbench.views.benchmarks import Panels
from workbench.views.canvas import PEERS, SERIES, TEXT_COLOUR, WARNING, picture
from workbench.views.caveats import caveat, caveat_notes

_LABEL_BOX = {"facecolor": "white", "linewidth": 0, "pad": 1}  # which hides the ceiling's line behind a label


@picture
def predicted_and_measured(predicted: Mapping[str, float], panels: Panels) -> Figure:
    """Plots each kernel's predicted share of a copy's speed, beside the share that each GPU in `panels` reached."""
    bars = {name: (share, f"{share:.0%}") for name, share in predicted.items()}
    series = {"predicted, from counts in the emulator": bars}
    timings = [timing for (run,) in panels.values() for timing in run.timings]
    for source, (run,) in panels.items():
        series[source] = {
            timing.name: (share := run.share(timing.name), f"{share:.0%}, {format_time(timing.time.median)}")
            for timing in run.timings
            if not caveat(timing)
        }
    names = list(dict.fromkeys(name for bars in series.values() for name in bars))
    figure = Figure((9, 1.7 + 0.25 * len(names) * len(series)))
    axes, height = figure.subplots(), 0.8 / len(series)
    for index, ((label, bars), colour) in enumerate(zip(series.items(), (PEERS[0], *SERIES), strict=False)):
        places = [names.index(name) - 0.4 + (index + 0.5) * height for name in bars]
        drawn = axes.barh(places, [100 * share for share, _ in bars.values()], height, color=colour, label=label)
        axes.bar_label(drawn, [text for _, text in bars.values()], padding=3, bbox=_LABEL_BOX)
    axes.axvline(100, color=TEXT_COLOUR, linewidth=1, zorder=1)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(0, 1.2 * axes.dataLim.x1))
    axes.set_xlabel("speed, % of a copy of the same bytes")
    notes = caveat_notes(timings) if panels else ["Predictions only: there is no GPU here, and no recorded run."]
    axes.set_title("\n".join(notes), loc="left", color=WARNING)
    figure.suptitle("Three transposes", x=0.01, ha="left", fontweight="bold")
    figure.legend(loc="outside lower center")
    return figure
