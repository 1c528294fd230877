import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from workbench.memory.windows import dlls

from .rig import LUID, Card, GiB, Windows


@pytest.fixture(scope="session")
def cc(lacking):
    return shutil.which("cc") or lacking("a C compiler")


@pytest.fixture(scope="session")
def stand_in(cc, tmp_path_factory):
    library = tmp_path_factory.mktemp("windows") / "stand_in.so"
    subprocess.run([cc, "-shared", "-fPIC", Path(__file__).with_name("stand_in.c"), "-o", library], check=True)
    return library


@pytest.fixture
def windows(stand_in, tmp_path, monkeypatch):
    """One card with a budget of 15 GiB. Each test has its own copy of the library, and so of its variables."""
    system = Windows(ctypes.CDLL(shutil.copy(stand_in, tmp_path)))
    system.set(devices=1, device_luid=[LUID], node_mask=1)
    system.adapters((LUID, 15 * GiB))
    monkeypatch.setattr(ctypes, "WinDLL", system.load, raising=False)
    monkeypatch.setattr("workbench.memory.windows.IS_HOST", True)
    dlls.load.cache_clear()
    yield system
    dlls.load.cache_clear()


@pytest.fixture
def card(monkeypatch):
    card = Card()
    for name in ("mem_get_info", "get_per_process_memory_fraction", "memory_stats_as_nested_dict", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(card, name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return card
