"""This copy of the workbench: its commit, and its notebooks and data (in the package in a wheel, else beside it)."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

__all__: list[str] = []

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent
NOTEBOOKS = ROOT / "notebooks"
DATA = ROOT / "data"


def commit() -> str | None:
    if commit := os.environ.get("WORKBENCH_COMMIT", "").strip():
        return commit
    # Without this test, git would answer for whatever repository the installed package lies in.
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(ROOT), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, check=True, text=True).stdout.strip()
    return None
