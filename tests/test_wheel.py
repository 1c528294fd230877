import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def installed(wheel, tmp_path):
    """The `workbench` command of a new environment, which holds the wheel and what it declares, with no extra."""
    if not os.environ.get("CI"):
        pytest.skip("it downloads torch; set CI to run it")
    uv, environment = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "environment"
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"  # the release that the other tests use
    subprocess.run([*uv, "venv", "--python", sys.executable, environment], cwd=tmp_path, check=True)
    subprocess.run([*uv, "pip", "install", "--python", environment, wheel, torch], cwd=tmp_path, check=True)
    yield shutil.which("workbench", path=environment / ("Scripts" if os.name == "nt" else "bin"))
    shutil.rmtree(environment)  # several GB


def test_the_wheel_carries_kernels_notebooks_and_data(wheel):
    carried = set(zipfile.ZipFile(wheel).namelist())
    for folder, prefix in [
        ("jit_kernels", ""),
        ("workbench", ""),
        ("notebooks", "workbench/"),
        ("data", "workbench/"),
    ]:
        files = [path.relative_to(ROOT).as_posix() for path in (ROOT / folder).rglob("*.*") if path.is_file()]
        wanted = {prefix + file for file in files if "__pycache__" not in file and "/." not in file}
        assert wanted
        assert wanted <= carried


def test_installed_alone_the_wheel_writes_a_report_and_hands_out_its_notebooks(installed, tmp_path):
    def workbench(*arguments):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run([installed, *arguments], cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    said = workbench("report", "hazards", "swin")
    assert "hazards: passed" in said
    assert 'swin: skipped. It needs timm: run `pip install ".[timm]"`' in said
    assert (tmp_path / "report" / "index.html").is_file()

    workbench("lab", "--version")  # JupyterLab starts, says its version and ends
    ours, copies = (
        {path.name: path.read_bytes() for path in top.glob("notebooks/*.ipynb")} for top in (ROOT, tmp_path)
    )
    assert copies == ours
