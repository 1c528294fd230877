"""The logic of the notebook `roofline`."""

from workbench.rooflines.counters import recorded_counters
from workbench.rooflines.decoding import decode_step, rule_by_rule
from workbench.rooflines.gains import before_and_after, patch_gains

__all__ = ["before_and_after", "decode_step", "patch_gains", "recorded_counters", "rule_by_rule"]
