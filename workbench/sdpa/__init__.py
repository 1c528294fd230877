"""What the `sdpa` notebook studies: chunked attention's time, memory and error, beside torch's kernels."""

from workbench.sdpa.accuracy import agreement, errors
from workbench.sdpa.speed import Sweep, race, sweep

__all__ = ["Sweep", "agreement", "errors", "race", "sweep"]
