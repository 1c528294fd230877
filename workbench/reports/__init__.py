"""Reports. A notebook stores its figures with `record`, and reads another machine's with `recorded`."""

from workbench.reports.figures import panels, record
from workbench.reports.results import recorded

__all__ = ["panels", "record", "recorded"]
