"""The logic of the notebook `hazards`."""

from workbench.overlaps.examples import like_the_published_case, other_schedules, with_a_wait_removed
from workbench.overlaps.records import published_case, recorded_verdicts

__all__ = ["like_the_published_case", "other_schedules", "published_case", "recorded_verdicts", "with_a_wait_removed"]
