import json

import nbformat
import pytest

from workbench import shipped
from workbench.reports import recorded
from workbench.reports.run import write_report

NOTEBOOKS = {path.stem: path for path in sorted(shipped.NOTEBOOKS.glob("*.ipynb"))}


@pytest.mark.full_size
@pytest.mark.parametrize("topic", NOTEBOOKS)
@pytest.mark.slow
def test_the_notebook_runs_without_a_warning(topic, tmp_path, lacking):
    (results,) = write_report([topic], {}, tmp_path, 1800)
    if results.status == "skipped":
        lacking(results.reason)
    assert results.status == "passed", results.reason
    assert results.figures.keys() == recorded(topic).figures.keys()
    cells = nbformat.read(tmp_path / f"{topic}.ipynb", 4).cells
    assert not [out.text for cell in cells for out in cell.get("outputs", []) if out.get("name") == "stderr"]


@pytest.mark.parametrize("topic", NOTEBOOKS)
def test_the_notebook_is_stored_without_outputs(topic):
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOKS[topic].read_bytes())["cells"])
