"""Imports point one way, also those inside functions."""

import ast

import pytest

from workbench import shipped

LAYERS = [  # each part imports only from those on earlier lines
    "jit_kernels collector errors shipped",
    "files tables provenance",
    "traces",
    "measure",
    "memory",
    "attention",
    "vae",
    "patches traffic hazards",
    "suites doctor selftest",
    "swin adaln_rope sdpa decodes overlaps",
    "rooflines",
    "views",
    "reports authoring",
    "cli magic",
    "__init__ __main__",
]
RANKS = {part: rank for rank, line in enumerate(LAYERS) for part in line.split()}
SOURCES = [path for package in ("jit_kernels", "workbench") for path in (shipped.ROOT / package).rglob("*.py")]


def part_of(module):
    package, *rest = module.split(".")
    return rest[0] if package == "workbench" else package


def imports():
    for path in SOURCES:
        own = part_of(".".join(path.relative_to(shipped.ROOT).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, own, prefix + alias.name) for alias in node.names)


def test_no_part_imports_from_its_own_layer_or_a_later_one():
    ours = [(path, own, name) for path, own, name in imports() if name.startswith(("workbench", "jit_kernels"))]
    assert len(ours) > 500
    assert [
        (path.name, name) for path, own, name in ours if part_of(name) != own and RANKS[part_of(name)] >= RANKS[own]
    ] == []


@pytest.mark.parametrize("library", ["matplotlib", "ipywidgets"])
def test_only_views_draw(library):
    assert {own for _, own, name in imports() if name.partition(".")[0] == library} == {"views"}
