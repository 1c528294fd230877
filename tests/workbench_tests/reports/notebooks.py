"""Tiny notebooks, and the command that runs them."""

import json

import nbformat
from click.testing import CliRunner
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from workbench.cli import main


def write_notebook(path, *cells, parameters=None, text="# A title", **metadata):
    """Cell 1 is `text`; the parameters, if any, and the code follow."""
    head = [new_markdown_cell(text)]
    if parameters is not None:
        head.append(new_code_cell(parameters, metadata={"tags": ["parameters"]}))
    code = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=head + code, metadata=metadata), path)
    return path


def write_skipped(path, **options):
    """A topic that gets its files without the cost of a kernel."""
    return write_notebook(path, "1", workbench={"requires": {"absent_module": "absent"}}, **options)


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
