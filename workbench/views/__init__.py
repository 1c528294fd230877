"""Plots and widgets. Nothing outside this package imports matplotlib or ipywidgets."""

from workbench.views.attention import attention_explorer, budget_sweeps, differences, splits
from workbench.views.authoring import access_explorer, accesses
from workbench.views.benchmarks import ceiling_shares, time_and_memory
from workbench.views.hazards import gantt, schedule_explorer, simulated_and_measured, tracking_gains
from workbench.views.norms import beside_published, bytes_moved, error_spreads, ladder, norm_explorer, pairings
from workbench.views.rooflines import counted_and_measured, predicted_and_measured, roofline, rule_explorer, rule_ladder
from workbench.views.vaes import memory_against_time, side_by_side, tile_maps, tiling_explorer
from workbench.views.windows import crops, fault_maps, photograph, window_explorer, window_map

__all__ = [
    "access_explorer",
    "accesses",
    "attention_explorer",
    "beside_published",
    "budget_sweeps",
    "bytes_moved",
    "ceiling_shares",
    "counted_and_measured",
    "crops",
    "differences",
    "error_spreads",
    "fault_maps",
    "gantt",
    "ladder",
    "memory_against_time",
    "norm_explorer",
    "pairings",
    "photograph",
    "predicted_and_measured",
    "roofline",
    "rule_explorer",
    "rule_ladder",
    "schedule_explorer",
    "side_by_side",
    "simulated_and_measured",
    "splits",
    "tile_maps",
    "tiling_explorer",
    "time_and_memory",
    "tracking_gains",
    "window_explorer",
    "window_map",
]
