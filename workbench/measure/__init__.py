"""Timing, ceilings, accuracy and the machine's description."""

from workbench.measure.machine import default_device
from workbench.measure.timings import Benchmark

__all__ = ["Benchmark", "default_device"]
