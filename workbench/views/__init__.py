"""Plots and widgets. Nothing outside this package imports matplotlib or ipywidgets."""

from workbench.views.benchmarks import ceiling_shares, time_and_memory
from workbench.views.windows import crops, fault_maps, photograph, window_explorer, window_map

__all__ = [
    "ceiling_shares",
    "crops",
    "fault_maps",
    "photograph",
    "time_and_memory",
    "window_explorer",
    "window_map",
]
