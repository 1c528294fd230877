"""Where the notebooks and data lie: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

__all__: list[str] = []

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent
NOTEBOOKS = ROOT / "notebooks"
DATA = ROOT / "data"
