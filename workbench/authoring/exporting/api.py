"""`wb.export`: assembles the package, runs its test without the workbench, and only then puts it in place."""

import json
import keyword
import os
import re
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2
import torch

from jit_kernels.internal import UserOp
from workbench._util.files import user_path, writing
from workbench._util.tables import Table, TableDisplay
from workbench._util.torch_private import reads_values
from workbench.authoring.define_op import EXAMPLES
from workbench.authoring.exporting import libraries
from workbench.authoring.exporting.loader_copy import loader_files
from workbench.authoring.exporting.op_module import OpModule, literal, short_name
from workbench.authoring.fingerprint import digest_of
from workbench.authoring.op_example import Floats, Integers, Listed
from workbench.errors import CheckError, InputError
from workbench.measure.grid import label_of

_LOADER_NEEDS = ("filelock", "ninja", "numpy", "platformdirs", "setuptools", "torch")
_METAL_NEEDS = ("pyobjc-framework-metal",)
_RUN_TEST = "import sys, unittest; sys.modules.update(jit_kernels=None, workbench=None); unittest.main(sys.argv.pop())"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Export(TableDisplay):
    """The package that `wb.export` wrote."""

    folder: Path
    package: str
    name: str
    """The op's, as in `from package import name`."""
    files: tuple[str, ...]
    """All but the loader's own code."""

    def table(self) -> Table:
        """Lists the files, and says how to use them."""
        usage = f"Install it with `pip install {self.folder}`, and use it as `from {self.package} import {self.name}`."
        return Table(f"Exported {self.name}, and its test passed", ["file"], [[name] for name in self.files], [usage])


def export(op: Any, folder: str | os.PathLike[str]) -> Export:
    """Writes an op from `wb.define_op` as a package that needs torch and a compiler, and not the workbench.

    The package has the kernels' sources, the op's functions, the winners of `wb.autotune`, a test and a README. It
    installs with pip, builds at its first import, and loads through Hugging Face's `kernels.get_local_kernel`.
    Nothing is written unless that test passes.

    Args:
        folder: a new or empty folder. The package takes its name.
    """
    if not isinstance(op, UserOp) or op not in EXAMPLES:
        raise InputError(f"wb.export takes an op from wb.define_op, not {type(op).__name__}.")
    target = user_path(folder).resolve()
    package = _package_name(target)
    _refuse_unless_empty(target)
    files = _package_files(op, package)
    with writing(folder):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=target if target.exists() else target.parent) as scratch:
            draft = Path(scratch, package)
            for path, text in files.items():
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
                (draft / path).write_bytes(text.encode(errors="surrogateescape"))
            if log := _failure_of_test(draft, f"test_{package}"):
                _refuse_a_reference_that_reads_values(op)
                raise CheckError(f"nothing was exported, since the package fails its own test:\n{log}")
            if not target.exists():
                draft.rename(target)
            else:  # it may be someone's current folder, so it stays the same folder
                _refuse_unless_empty(target, but=Path(scratch))
                for child in draft.iterdir():
                    child.rename(target / child.name)
    shown = [
        str(path) for path in files if "_loader" not in path.parts or path.parent.parts[-2:] == ("_loader", "include")
    ]
    return Export(target, package, short_name(op), tuple(sorted(shown)))


def _package_name(folder: Path) -> str:
    name = re.sub(r"[-. ]", "_", folder.name).lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]*[a-z0-9]", name) or keyword.iskeyword(name):
        raise InputError(f"the package takes its folder's name, and {folder.name!r} is none. Use one like fused_norm.")
    if name in {*sys.stdlib_module_names, *_LOADER_NEEDS, *libraries.OUR_PACKAGES, "build", "kernels"}:
        raise InputError(f"the package takes its folder's name, and {name} is another module's. Choose another.")
    return name


def _refuse_unless_empty(folder: Path, but: Path | None = None) -> None:
    with writing(folder):
        if folder.exists() and not (folder.is_dir() and all(child == but for child in folder.iterdir())):
            raise InputError(f"{folder} exists, and is no empty folder. wb.export replaces nothing: choose another.")


def _package_files(op: UserOp, package: str) -> dict[PurePosixPath, str]:
    module = OpModule(op, package, taken=OpModule(op, package, taken=None).values)
    for note in module.notes:
        warnings.warn(note, stacklevel=3)
    inside = {PurePosixPath("ops.py"): module.text(), **module.kernels.files}
    inside |= {"_loader" / path: text for path, text in loader_files(module.suffixes).items()}
    example, definition = EXAMPLES[op], op.definition
    context = {
        "package": package,
        "name": short_name(op),
        "module": module,
        "definition": definition,
        "example": example,
        "inputs": [(each, _drawn(value)) for each, value in zip(definition.parameters, example.inputs, strict=True)],
        "signature": repr(op).removesuffix(">").partition("(")[2],
        "qualified_name": example.name or f"{package}::{short_name(op)}",
        "requirements": [*_requirements(".metal" in module.suffixes), *sorted(module.requirements - {*_LOADER_NEEDS})],
        "tolerances": ", ".join(
            literal(float(getattr(example.options, name) or 0)) for name in ("ulps", "atol", "rtol")
        ),
        "label_of": label_of,
        "quoted": json.dumps,
        "build_id": f"_{package}_{digest_of(sorted(inside.items()))[:12]}",
    }
    paths = {
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
        "test.py": f"test_{package}.py",
        "init.py": f"{package}/__init__.py",
        "variant.py": "build/torch-universal/__init__.py",
        "metadata.json": "build/torch-universal/metadata.json",
    }
    files = {
        PurePosixPath(path): _TEMPLATES.get_template(f"{name}.jinja").render(context) for name, path in paths.items()
    }
    return files | {package / path: text for path, text in inside.items()}


def _requirements(has_metal: bool) -> list[str]:
    """The loader's, with the floors that this project declares."""
    wanted = _LOADER_NEEDS + _METAL_NEEDS * has_metal
    try:
        declared = {re.split(r"[^\w-]", line)[0].lower(): line for line in metadata.requires("kernel-workbench") or ()}
    except metadata.PackageNotFoundError:  # run from a checkout
        declared = {}
    return [declared.get(name, name) for name in wanted]


def _drawn(value: Any) -> str:
    """The test's Python for one input."""
    if not isinstance(value, Floats | Integers | Listed):
        return literal(value)
    head = f"{literal(value.shape)}, {value.dtype}"
    if isinstance(value, Listed):
        return f"listed({head}, {value.values})"
    if isinstance(value, Integers):
        return f"integers({head}, low={value.low}, high={value.high})"
    return f"floats({head}, mean={value.mean:.3g}, std={value.std:.3g}, low={value.low:.6g}, high={value.high:.6g})"


def _refuse_a_reference_that_reads_values(op: UserOp) -> None:
    def blank(value: Any) -> Any:
        is_tensor = isinstance(value, Floats | Integers | Listed)
        return torch.empty(value.shape, dtype=value.dtype) if is_tensor else value

    if reads_values(lambda: op.definition.run_fake(list(map(blank, EXAMPLES[op].inputs)))):
        raise InputError(
            f"the reference of {short_name(op)} reads a tensor's values, as `int(n)`, `.tolist()` and `x[mask]` do. "
            "torch.compile runs it on shapes alone: write it with masks and torch.where."
        )


def _failure_of_test(folder: Path, module: str) -> str:
    """The end of its log. Empty if it passes."""
    command = [sys.executable, "-B", "-X", "utf8", "-c", _RUN_TEST, module]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    result = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    log = result.stderr.replace(f"{folder}{os.sep}", "").strip()[-4000:]
    return (log or f"It exited with {result.returncode}.") if result.returncode else ""
