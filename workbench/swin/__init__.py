"""What the `swin` notebook studies: the fault in Microsoft's merge kernel, and Swin-T on a photograph."""

from workbench.swin.fault import merge_fault
from workbench.swin.model import parity, swin_t

__all__ = ["merge_fault", "parity", "swin_t"]
