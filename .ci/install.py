"""Installs the checkout with the given extras into this interpreter, once, and leaves its torch alone."""

import hashlib
import shutil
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
    # The compiler comes second. In one go, pip would take the newest and then look for a torch to suit it.
    status = add(extras.removesuffix(",nvcc"))
    if status == 0 and (extras.endswith(",nvcc") or card_lacks_compiler()):
        status = add("nvcc")
    if status == 0:
        with suppress(OSError):
            stamp.write_text(wanted)
    return status


def add(extras: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        # Without these pins, a new torchvision would bring its own torch in place of a ROCm or conda build.
        pins, kept = Path(folder, "pins.txt"), installed("torch", "torchvision")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in kept.items()))
        command = [*installer(), "--constraint", str(pins), "--editable", f".[{extras}]"]
        return subprocess.run(command, cwd=ROOT, check=False).returncode


def installer() -> list[str]:
    if not installed("pip"):  # as in an environment that uv made
        if uv := shutil.which("uv"):
            return [uv, "pip", "install", "--python", sys.executable]
        subprocess.run([sys.executable, "-m", "ensurepip"], check=False)
    return [sys.executable, "-m", "pip", "install"]


def card_lacks_compiler() -> bool:
    """NVIDIA's compiler wheels suit a torch that has brought those of CUDA 13 or later."""
    suits = int(installed("cuda-toolkit").get("cuda-toolkit", "0").partition(".")[0]) >= 13
    return suits and bool(shutil.which("nvidia-smi")) and not shutil.which("nvcc")


def installed(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


if __name__ == "__main__":
    sys.exit(install(sys.argv[1]))
