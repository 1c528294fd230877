"""Installs the checkout with the given extras into this interpreter, once, and leaves its torch alone."""

import hashlib
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def install(extras: str) -> int:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = Path(sys.prefix, f".kernel-workbench-{extras}")
    if stamp.is_file() and stamp.read_text() == wanted and installed("kernel-workbench"):
        return 0
    with tempfile.TemporaryDirectory() as folder:
        # Without these pins, a new torchvision would bring its own torch in place of a ROCm or conda build.
        pins = Path(folder, "pins.txt")
        pins.write_text(
            "".join(f"{name}=={version}\n" for name, version in installed("torch", "torchvision").items())
        )
        pip = [sys.executable, "-m", "pip", "install", "--constraint", pins, "--editable", f".[{extras}]"]
        status = subprocess.run(pip, cwd=ROOT, check=False).returncode
    if status == 0:
        with suppress(OSError):
            stamp.write_text(wanted)
    return status


def installed(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


if __name__ == "__main__":
    sys.exit(install(sys.argv[1]))
