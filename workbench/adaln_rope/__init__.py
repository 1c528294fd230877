"""What the `adaln_rope` notebook studies: a ladder of kernels, their errors, a FLUX block, and published figures."""

from workbench.adaln_rope.blocks import flux_blocks
from workbench.adaln_rope.errors import Errors, errors
from workbench.adaln_rope.ladder import climb, source_of
from workbench.adaln_rope.published import published_shares

__all__ = ["Errors", "climb", "errors", "flux_blocks", "published_shares", "source_of"]
