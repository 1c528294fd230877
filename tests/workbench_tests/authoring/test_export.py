import ast
import math
import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import PurePosixPath

import pytest
import torch

import jit_kernels as jk
import workbench as wb
from jit_kernels.toolchain.recipes import recipe_for, with_constants
from jit_kernels.user_ops import definition, op, tuned
from workbench.authoring.exporting import api
from workbench.authoring.exporting.kernel_files import KernelFiles
from workbench.authoring.exporting.loader_copy import loader_files
from workbench.errors import CheckError, InputError

NOTEBOOK = """
import torch, jit_kernels as jk, workbench as wb
source = jk.load("shift.cu", include_dirs=["headers"], defines={"FACTOR": 2})
source.offset.set([5.0])
kernel = source.shift.using(UNROLL=2)

def launch(x, block):
    kernel[jk.cdiv(x.numel(), block), block](x, y := torch.empty_like(x), x.numel())  # a comment that stays
    return y

def reference(x):
    return 2 * x + 5

launch = wb.autotune(launch, reference, {"block": [2048, 64]})
device = "cuda" if torch.cuda.is_available() else "cpu"
op = wb.define_op(launch, reference, torch.randn(99, device=device), backward=lambda g, x: 2 * g, name="mine::shift")
"""
SHIFT = """
#include <deep/factor.h>
__constant__ float offset;
constexpr int UNROLL = 1;
__global__ void shift(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = times(x[i]) + offset * (UNROLL - 1);
}
"""
RECIPIENT = """
import sys
sys.modules.update(jit_kernels=None, workbench=None)
import pathlib, kernels, torch, shift_kernel
x = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
for package in (shift_kernel, kernels.get_local_kernel(pathlib.Path(sys.argv[1]))):
    out = torch.compile(lambda x: package.shift(x), fullgraph=True, backend="aot_eager")(x)
    print(out.tolist(), torch.autograd.grad(out.sum(), x)[0].tolist())
print(shift_kernel.shift(x).tolist(), "site" in pathlib.Path(shift_kernel.__file__).parts)
"""


@pytest.mark.slow
def test_a_package_installs_and_runs_with_no_workbench_and_none_of_its_authors_files(tmp_path, monkeypatch):
    (home := tmp_path / "author" / "headers" / "deep").mkdir(parents=True)
    (home / "factor.h").write_text('#include "pack.h"\n__device__ float times(float x) { return FACTOR * x; }')
    monkeypatch.chdir(tmp_path / "author")
    for name, text in {"shift.cu": SHIFT, "notebook.py": NOTEBOOK}.items():
        (tmp_path / "author" / name).write_text(text)
    namespace = runpy.run_path("notebook.py")
    (tmp_path / "author" / "shift.cu").write_text("edited since")
    exported = wb.export(namespace["op"], tmp_path / "Shift-Kernel")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "author").rename(tmp_path / "gone")

    assert "from shift_kernel import shift" in str(exported)
    assert "shift_kernel/_loader/include/pack.h" in exported.files
    assert "# a comment that stays" in (exported.folder / "shift_kernel" / "ops.py").read_text()
    assert not [path for path in exported.folder.rglob("*") if path.is_file() and str(tmp_path) in path.read_text()]
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", exported.folder]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", RECIPIENT, exported.folder], env=environment, text=True)
    assert output.splitlines() == ["[7.0, 7.0, 7.0] [2.0, 2.0, 2.0]"] * 2 + ["[7.0, 7.0, 7.0] True"]


def written(fn, reference=None, *example, **options):
    """Runs the op's module as `export` writes it, on our own loader."""
    defined = wb.define_op(fn, reference or fn, *(example or [torch.randn(4)]), **options)
    text = api._package_files(defined, "package")[PurePosixPath("package/ops.py")]
    loader = type("jk", (), {**vars(definition), **vars(op), **vars(tuned), "cdiv": jk.cdiv})
    exec(text.replace("from . import _loader as jk", ""), namespace := {"jk": loader})
    return next(value for name, value in namespace.items() if isinstance(value, op.UserOp)), text


LIMITS = {"low": -math.inf, "high": (0.5, torch.float32), "none": ()}


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@torch.no_grad()
def decorated(x, größe=LIMITS["high"], *, fn=torch.sin):
    """A docstring,
    of two lines."""
    return fn(x).clamp(LIMITS["low"], größe[0]) * factorial(3)


def closure(by):
    def scaled(x):
        text = """a string that
        is indented"""
        return x * by * len(text) * jk.cdiv(3, 2)

    return scaled


# fmt: off
FIRST, SECOND = (lambda x: x + 1), (lambda x: (lambda y: y * 3)(x))
(BROKEN_OVER_LINES,) = [lambda x:
                        x * math.pi]
# fmt: on


@pytest.mark.parametrize(
    "fn", [decorated, closure(3), FIRST, SECOND, BROKEN_OVER_LINES, torch.tanh, partial(torch.clamp, min=0.25)]
)
def test_functions_are_carried_with_all_that_they_name(fn):
    exported, _ = written(fn)
    torch.testing.assert_close(exported(x := torch.linspace(-1, 1, 4)), fn(x), rtol=0, atol=0)


def in_packs(x, pack):
    return torch.cat([2 * x[: len(x) - len(x) % pack], x[len(x) - len(x) % pack :]])


def test_a_winner_that_was_wrong_at_another_size_is_left_out():
    fn = wb.autotune(in_packs, lambda x: 2 * x, {"pack": [64, 1]})
    fn(torch.randn(1008))
    with pytest.warns(UserWarning, match="pack=64 is wrong for some of"):
        exported, _ = written(fn, lambda x: 2 * x, torch.randn(4096))
    assert exported(torch.ones(4080)).sum() == 2 * 4080

    only = wb.autotune(in_packs, lambda x: 2 * x, {"pack": [64, 48]})
    only(torch.randn(48))
    only(torch.randn(64))
    with pytest.raises(InputError, match=r"no winner that is always right.*Add a constraint"):
        written(only, lambda x: 2 * x, torch.randn(64))


def test_a_function_whose_file_has_changed_is_refused(tmp_path):
    (file := tmp_path / "helpers.py").write_text("def fn(x):\n    return x.clamp(max=100)")
    fn = runpy.run_path(file)["fn"]
    file.write_text("def fn(x):\n    return x.clamp(max=101)")
    with pytest.raises(InputError, match="has changed in its file"):
        written(fn)


def test_an_installed_library_becomes_a_requirement():
    def fn(x):
        return x * len(pytest.__name__)

    files = api._package_files(wb.define_op(fn, fn, torch.ones(2)), "package")
    assert '"pytest",' in files[PurePosixPath("pyproject.toml")]


WEIGHT, LINEAR = torch.ones(4), torch.nn.Linear(4, 4)
exec("def typed_at_a_prompt(x): return 2 * x")


def uses_weight(x):
    return x * WEIGHT


def imports_inside(x):
    import workbench.errors

    return x * len(workbench.errors.__all__)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([lambda x: uses_weight(x)], "its `fn` → `uses_weight` → `WEIGHT` is a tensor"),
        ([lambda x, w=WEIGHT: x * w], "the default of `w` is a tensor"),
        ([lambda x: LINEAR(x)], "`LINEAR` is a Linear module"),
        ([lambda x: x * bool(wb)], "`wb` needs the module workbench"),
        ([lambda x: x * bool(jk.load)], r"calls jk\.load"),
        ([lambda x: x * bool(InputError)], "part of Kernel Workbench"),
        ([imports_inside], r"needs the module workbench\.errors"),
        ([globals()["typed_at_a_prompt"]], "no source that Python has kept"),
        ([closure(1), closure(1.0)], "its `reference` → `by` is not the `by`"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(functions, message, tmp_path):
    with pytest.raises(InputError, match=message):
        wb.export(wb.define_op(functions[0], functions[-1], torch.ones(4)), tmp_path / "package")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine", "replaces nothing"), ("mine/notes", "replaces nothing"), ("2nd", "folder's name"), ("json", "another")],
)
def test_no_folder_is_replaced_and_a_bad_name_is_refused(name, message, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("my work")
    with pytest.raises(InputError, match=message):
        wb.export(wb.define_op(FIRST, FIRST, torch.ones(2)), tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "notes"]
    with pytest.raises(InputError, match=r"takes an op from wb\.define_op"):
        wb.export(FIRST, tmp_path / "package")


@pytest.mark.slow
def test_a_package_that_fails_its_test_is_not_written_and_an_empty_folder_is_filled(tmp_path):
    def fn(x, index, total):
        total += x[index] * settings["by"]
        return (100 * x).round().long()

    def reference(x, index, total):
        total += 2 * x[index]
        return (100 * x).floor().long()

    settings = {"by": 2}
    example = torch.linspace(2.007, 9.007, 5), torch.tensor([4, 0]), torch.tensor([1.0, 2.0])
    defined = wb.define_op(fn, reference, *example, mutates=["total"], ulps=1, relative=1)
    (folder := tmp_path / "package").mkdir()
    settings["by"] = 2.5
    with pytest.raises(CheckError, match=r"(?s)fails its own test.*not close"):
        wb.export(defined, folder)
    assert list(tmp_path.rglob("*")) == [folder]
    settings["by"] = 2
    assert {path.name for path in wb.export(defined, folder).folder.iterdir()} >= {"package", "README.md"}
    assert not list(folder.glob(".*"))


def test_a_reference_that_reads_values_is_refused_by_name(tmp_path, monkeypatch):
    def keep_first(x, count):
        y = torch.zeros_like(x)
        y[: int(count)] = x[: int(count)]
        return y

    defined = wb.define_op(keep_first, keep_first, torch.randn(5), torch.tensor(3))
    monkeypatch.setattr("workbench.authoring.exporting.api._failure_of_test", lambda *_: "Dynamo's traceback")
    with pytest.raises(InputError, match="the reference of keep_first reads a tensor's values"):
        wb.export(defined, tmp_path / "package")
    assert not list(tmp_path.iterdir())


def test_variants_of_a_source_and_headers_of_one_name_stay_apart(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "pack.h").write_text("// mine")
    (tmp_path / "k.cu").write_text('#include "other/pack.h"\n#include "pack.h"\nconstexpr int N = 1;')
    files, recipe = KernelFiles(), recipe_for(tmp_path / "k.cu")
    paths = [files.add(each) for each in (recipe, with_constants(recipe, {"N": 2}), recipe)]
    texts = [files.files["kernels" / path] for path in paths]
    assert [text[-2] for text in texts] == ["1", "2", "1"]
    mine, ours = (line.split('"')[1] for line in texts[0].splitlines()[:2])
    assert files.files[PurePosixPath("kernels", mine)] == "// mine"
    assert "struct alignas" in files.files[PurePosixPath("_loader/include", ours)]


@pytest.mark.parametrize(("suffix", "needed", "spared"), [(".cu", "hip", "metal"), (".metal", "host.cpp", "emulator")])
def test_the_loader_imports_only_itself_and_its_few_dependencies(suffix, needed, spared):
    files = loader_files([suffix])
    nodes = [node for path, text in files.items() if path.suffix == ".py" for node in ast.walk(ast.parse(text))]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names <= {*api._LOADER_NEEDS, "Metal", "objc"}
    listing = " ".join(map(str, files))
    assert (needed in listing, spared in listing, "families" in listing) == (True, False, False)
