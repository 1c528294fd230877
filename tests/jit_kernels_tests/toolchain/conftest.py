import pytest

from jit_kernels.toolchain import cache


@pytest.fixture
def cold_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JIT_KERNELS_CACHE", str(tmp_path_factory.mktemp("cache")))
    return cache.root()


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write
