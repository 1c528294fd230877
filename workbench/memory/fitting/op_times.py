"""Predicts an op's time on a card: its roofline bound, over the share of that roof which such kernels reach."""

from workbench.traffic.cost import cost_of
from workbench.traffic.records import Step
from workbench.traffic.roofs import Roofs
from workbench.traffic.rules import RULES

# These four are fitted to whole steps on an H100: see benchmarks/step_times.py.
_ATTENTION_SHARE, _NARROW_HEADS_SHARE, _TORCH_BANDWIDTH_SHARE = 0.71, 0.47, 0.58
_SUSTAINED_COMPUTE_SHARE = 0.9
"""The roof is that of a short burst. In a step, the card is at its power limit and lowers its clock."""
_TUNED_BANDWIDTH_SHARE = 0.9
"""What our kernel families are tuned to reach."""
HOST_SECONDS_PER_OP = 35e-6
"""Python's time for each op of a model, with its modules' calls. It is fitted to SDXL's UNet at 1024×1024."""


def seconds_of(step: Step, roofs: Roofs) -> float:
    cost, compute_share = cost_of([step], RULES, roofs), _SUSTAINED_COMPUTE_SHARE
    if step.matrix and "atten" in step.op:
        compute_share = _ATTENTION_SHARE if step.sources[0].shape[-1] > 64 else _NARROW_HEADS_SHARE
    is_tuned = step.matrix or step.op.startswith("jit_kernels::")
    bandwidth_share = _TUNED_BANDWIDTH_SHARE if is_tuned else _TORCH_BANDWIDTH_SHARE
    return max(cost.compute_us / compute_share, cost.memory_us / bandwidth_share, roofs.launch_us) / 1e6
