import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_carries_kernels_notebooks_and_data(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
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
