"""What the `vae` notebook studies: when to tile, what tiles do to a picture, and what each way of decoding costs."""

from workbench.decodes.pictures import three_ways
from workbench.decodes.races import Race, races
from workbench.decodes.thresholds import published_cases

__all__ = ["Race", "published_cases", "races", "three_ways"]
