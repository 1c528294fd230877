"""The manual's samples run, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from workbench import shipped
from workbench.cli import main

PAGES = {path.name: path for path in (shipped.ROOT / "README.md", *sorted((shipped.ROOT / "docs").glob("*.md")))}
AS_A_NOTEBOOK = """
import json, sys
from IPython import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.load(sys.stdin):
    shell.run_cell(cell).raise_error()
"""
SLOW = ("report", "sweep", "compare", "lab", "bench", "resources", "doctor")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(shipped.DATA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if "python" in dict(blocks(page))])
def test_a_pages_python_and_kernel_cells_run_in_order(page, folder):
    cells = []
    for language, text in blocks(page):
        if named := re.match(r"// (\w+\.cu)\n", text):
            (folder / named[1]).write_text(text)
        elif language == "python" or text.startswith("%%kernel"):
            cells.append(text)
    run = subprocess.run([sys.executable, "-c", AS_A_NOTEBOOK], input=json.dumps(cells), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run_or_if_slow_parse(page, folder):
    (folder / "trace.json.gz").write_bytes((shipped.DATA / "examples" / "llama_report.json").read_bytes())
    lines = [
        line for language, text in blocks(page) if language == "sh" for line in text.replace("\\\n", "").splitlines()
    ]
    for _, name, *words in (shlex.split(line, comments=True) for line in lines if line.startswith("workbench ")):
        if name in SLOW:
            main.commands[name].make_context(name, words)
        else:
            result = CliRunner().invoke(main, [name, *words])
            assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
