import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.memory.fitting import planner
from workbench.memory.windows import dlls

from .fakes import LUID, FakeCard, FakeWindows, GiB


@pytest.fixture(scope="session")
def cc(lacking):
    return shutil.which("cc") or lacking("a C compiler")


@pytest.fixture(scope="session")
def fake_dlls(cc, tmp_path_factory):
    library = tmp_path_factory.mktemp("windows") / "fake_dlls.so"
    subprocess.run([cc, "-shared", "-fPIC", Path(__file__).with_name("fake_dlls.c"), "-o", library], check=True)
    return library


@pytest.fixture
def windows(fake_dlls, tmp_path, monkeypatch):
    """One card with a budget of 15 GiB. Each test has its own copy of the library, and so of its variables."""
    system = FakeWindows(ctypes.CDLL(shutil.copy(fake_dlls, tmp_path)))
    system.set(devices=1, device_luid=[LUID], node_mask=1)
    system.adapters((LUID, 15 * GiB))
    monkeypatch.setattr(ctypes, "WinDLL", system.load, raising=False)
    monkeypatch.setattr("workbench.memory.windows.IS_HOST", True)
    dlls.load.cache_clear()
    yield system
    dlls.load.cache_clear()


@pytest.fixture
def card(monkeypatch):
    card = FakeCard()
    for name in ("mem_get_info", "get_per_process_memory_fraction", "memory_stats_as_nested_dict", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(card, name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return card


@pytest.fixture
def fit():
    """On the CPU, where small budgets mean something."""
    made = []
    yield lambda *args: made.append(wb.memory.fit(*args, device="cpu")) or made[-1]
    for each in made:
        each.undo()


@pytest.fixture
def dry_runs(monkeypatch):
    calls, plan_call = [], planner.plan_call
    monkeypatch.setattr(planner, "plan_call", lambda *args, **kwargs: calls.append(1) or plan_call(*args, **kwargs))
    return calls


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
