"""Real snapshots, against torch's own counts: ones that others have published, and ones that we record."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from workbench import shipped
from workbench.memory.snapshots.history import START, History
from workbench.memory.snapshots.usage import usage_at
from workbench.traces import memory_snapshot, plain_pickle

from .snapshots import MiB, report

RECORDED = Path(__file__).with_name("h100_snapshots")
"""By record_snapshots.py, on an H100 on 2026-12-31 with torch 2.11. Only their frames' folders are renamed."""
PUBLIC = Path(os.environ.get("WORKBENCH_SNAPSHOTS") or Path(__file__).parents[4] / "shared" / "snapshots")


def public(pattern):
    return sorted(PUBLIC.glob(pattern)) or pytest.skip("needs the public snapshots; see docs/out_of_memory.md")


def test_public_snapshots_end_at_the_totals_in_their_segments():
    for path in public("*.p*kl*"):
        data, _ = plain_pickle.load(path)
        segments = data if isinstance(data, list) else data["segments"]
        for device in {segment["device"] for segment in segments}:
            usage = report(path, "--at", "dump", "--device", str(device))["usage"]
            for ours, theirs in ("allocated", "requested_size"), ("reserved", "total_size"):
                assert usage[ours] == sum(each[theirs] for each in segments if each["device"] == device), path


def test_public_histories_rewind_with_every_tensor_inside_a_segment():
    for path in public("*.p*kl*"):
        for device in memory_snapshot.read(path).devices.values():
            history = History(device)
            assert history.unpaired == 0, path
            for moment in (*range(START, history.end, 499), history.peak, *history.ooms):
                usage = usage_at(history, moment)
                assert usage.allocated + usage.rounding + usage.awaiting_free + usage.free == usage.reserved, path


def test_rewound_blocks_add_up_to_what_torch_counted_at_earlier_snapshots():
    """Some releases put the bytes of all active blocks in a "snapshot" event."""
    (path,) = public("JasperSolt*")
    history, trace = History(memory_snapshot.read(path).devices[0]), plain_pickle.load(path)[0]["device_traces"][0]
    marks = {moment: event["size"] for moment, event in enumerate(trace) if event["action"] == "snapshot"}
    assert len(marks) == 9
    assert {moment: (usage := usage_at(history, moment)).reserved - usage.free for moment in marks} == marks


def test_a_public_failure_on_the_second_of_three_cards_with_expandable_segments():
    result = report(*public("Constructor-Sun*"))
    assert (result["device"], result["cause"], result["failure"]["source"]["line"]) == (1, "live tensors", 181)
    # Dumped after the exception unwound, on a card of 80 GB.
    assert 78 << 30 < result["usage"]["allocated"] < result["usage"]["reserved"] < 80 << 30
    assert "expandable" not in str(result["advice"])


@pytest.mark.parametrize("anew", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("training", None),
        ("live_tensors", "live tensors"),
        ("live_tensors_expandable", "live tensors"),
        ("fragmentation", "fragmentation"),
        ("fragmentation_expandable", None),  # the advice works
    ],
)
def test_a_recorded_snapshot_has_torchs_peaks_and_the_planted_cause(tmp_path, name, cause, anew):
    folder = tmp_path if anew else RECORDED
    if anew:
        subprocess.run([sys.executable, shipped.ROOT / "benchmarks" / "record_snapshots.py", folder, name], check=True)
    result, counters = report(folder / f"{name}.pickle"), json.loads((folder / f"{name}.json").read_text())
    assert {key: result[key] for key in counters} == counters
    assert (result["failure"] and result["cause"]) == cause
    assert result["rows"][0]["source"]["file"].endswith("record_snapshots.py")
    if name == "fragmentation":
        assert result["usage"]["fragmented"] == 6 * 64 * MiB
