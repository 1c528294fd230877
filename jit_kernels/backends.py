"""Which back end runs. A choice is a string, so that it can travel through a torch op to its backward."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from jit_kernels.errors import BackendError
from jit_kernels.toolchain.cuda import Cuda
from jit_kernels.toolchain.interface import Toolchain

__all__ = ["use"]

AUTO = "auto"
REFERENCE = "reference"
TOOLCHAINS = {"cuda": Cuda}


class _Thread(threading.local):  # unlike a ContextVar, torch.compile can read this and guard on it
    def __init__(self) -> None:
        self.choice = AUTO


_thread = _Thread()
_watchers: dict[int, set[str]] = {}


@contextmanager
def use(backend: str) -> Iterator[None]:
    """Runs this thread's kernels on one back end: "cuda" or "reference".

    It raises `BackendError` where that back end cannot run, and never falls through to another.
    """
    if backend not in (names := [*TOOLCHAINS, REFERENCE]):
        raise ValueError(f"jk.use: backend is {backend!r}; choose one of {', '.join(names)}.")
    if backend != REFERENCE:
        toolchain(backend)
    before, _thread.choice = _thread.choice, backend
    try:
        yield
    finally:
        _thread.choice = before


def chosen() -> str:
    return _thread.choice


def gpu_at_hand() -> str | None:
    """The name of the back end for this machine's GPU."""
    return "cuda" if torch.cuda.is_available() else None


@cache
def toolchain(choice: str) -> Toolchain:
    if choice == REFERENCE:
        raise BackendError('a kernel from jk.load has no reference; launch it outside jk.use("reference").')
    return toolchain(gpu_at_hand() or "cuda") if choice == AUTO else TOOLCHAINS[choice].find()


def toolchain_for(arch: str) -> Toolchain:
    if re.fullmatch(r"sm_\d{2,3}[af]?", str(arch)):
        return Cuda.find([arch])
    raise ValueError(f'arch is {arch!r}; name an architecture as in "sm_90".')


def note(backend: str) -> None:
    """Tells the watchers that something ran on this back end."""
    if _watchers:
        for seen in list(_watchers.values()):
            seen.add(backend)


@contextmanager
def watch() -> Iterator[set[str]]:
    """Gathers the names of the back ends that really run, on any thread: backward has its own."""
    seen: set[str] = set()
    _watchers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _watchers[id(seen)]
