"""What only Windows knows of a card's memory. A look-up that fails answers None, on any system."""

import sys

__all__: list[str] = []

IS_HOST: bool = sys.platform == "win32"
