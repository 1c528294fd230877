import pytest

from jit_kernels.toolchain.launcher import PreparedLaunch


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel that is launched, and the addresses of its tensors."""
    seen, real = [], PreparedLaunch.__call__

    def spy(self, toolchain, device, *tensors):
        seen.append((self.name, [tensor.data_ptr() for tensor in tensors]))
        real(self, toolchain, device, *tensors)

    monkeypatch.setattr(PreparedLaunch, "__call__", spy)
    return seen


@pytest.fixture(scope="session")
def comfy(lacking):
    """comfy-kitchen, on its eager back end alone."""
    try:
        import comfy_kitchen
    except ImportError:
        lacking("comfy-kitchen")
    for name in comfy_kitchen.list_backends():
        if name != "eager":
            comfy_kitchen.disable_backend(name)
    yield comfy_kitchen
    for name in comfy_kitchen.list_backends():
        comfy_kitchen.enable_backend(name)
