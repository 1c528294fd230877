import weakref

import pytest

from workbench.vae import api, calibration, strips


@pytest.fixture(autouse=True)
def calibration_file(tmp_path, monkeypatch):
    """Keeps the tests away from the user's own calibration."""
    monkeypatch.setenv("WORKBENCH_CALIBRATION", str(tmp_path / "kept" / "vae.json"))
    (tmp_path / "kept").mkdir()
    return calibration.calibration_path()


@pytest.fixture
def plans(monkeypatch):
    """Collects every plan that is made."""
    made, plan_for = [], api.plan_for
    monkeypatch.setattr(api, "plan_for", lambda *given: made.append(plan_for(*given)) or made[-1])
    return made


@pytest.fixture
def inject_error(monkeypatch):
    """Call with an error and how often to raise it, in the middle of a decode. Gives weak references to strips."""
    convolve, seen = strips.StripOps.convolve, []

    def arm(error, times):
        left = [times]

        def flaky(self, step, rows, x):
            seen.append(weakref.ref(x.values))
            if "conv_out" in step.layer and left[0]:
                left[0] -= 1
                raise error("out of memory")
            chunk = convolve(self, step, rows, x)
            seen.append(weakref.ref(chunk.values))
            return chunk

        monkeypatch.setattr(strips.StripOps, "convolve", flaky)
        return seen

    return arm
