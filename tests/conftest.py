import gc
import os
import signal

import psutil
import pytest
import torch

WORKER_BYTES = 3 << 30  # with the notebooks and compilers that it starts


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One for each core, as far as host and GPU memory go."""
    memories = [psutil.virtual_memory().available]
    if torch.cuda.is_available():
        memories.append(torch.cuda.get_device_properties().total_memory)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores, min(memories) // WORKER_BYTES))


def pytest_collection_modifyitems(items):
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if markers & {"gpu", "any_gpu"} or ("full_size" in markers and torch.cuda.is_available()):
            item.add_marker(pytest.mark.serial)  # they measure the card's memory, or fill it
        if "gpu" in markers and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA or ROCm GPU"))
        if "any_gpu" in markers and not (torch.cuda.is_available() or torch.backends.mps.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the imported libraries and the tests themselves


@pytest.fixture(scope="session")
def lacking():
    """Call with what is missing: a user's machine skips the test, and CI fails it."""
    return lambda what: (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and the tests that send it would then wait in vain."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
