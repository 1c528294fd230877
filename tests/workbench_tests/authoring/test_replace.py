import copy
import warnings

import pytest
import torch
from pydantic import TypeAdapter
from torch import nn
from torch.nn import functional as F

import jit_kernels as jk
import workbench as wb
from workbench.authoring.replace import Run
from workbench.errors import CheckError, InputError


class Double(nn.Module):
    def forward(self, x):
        return (x.repeat(50, 1)[: len(x)] + x).contiguous()


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(16, 16), Double(), nn.BatchNorm1d(16), nn.Dropout(), nn.Sequential(Double())).to(
        device
    )


@pytest.mark.parametrize(("target", "names"), [(Double, ("1", "4.0")), ("Double", ("1", "4.0")), ("4.*", ("4.0",))])
@pytest.mark.slow
def test_replacing_reports_no_difference_and_less_memory_and_leaves_the_rest(model, scale, device, target, names):
    state = copy.deepcopy(model.state_dict())
    change = wb.replace(model, target, scale, torch.randn(64, 16, device=device))
    assert (change.replaced, change.largest_difference) == (names, 0)
    assert len(names) == 1 or change.after.peak_bytes < change.before.peak_bytes / 10
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.filterwarnings("ignore:the replacement is far off")
def test_a_difference_is_always_from_the_models_own_code():
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False)), torch.ones(4, 1)
    nn.init.constant_(model[0].weight, 2)
    first = wb.replace(model, nn.Linear, lambda module, x: x * module.weight + 1, x)
    assert (first.largest_difference, first.relative_difference, model(x)[0].item()) == (1, 0.5, 3)
    nn.init.zeros_((twin := copy.deepcopy(model))[0].weight)
    assert twin(x)[0].item() == 1
    second = wb.replace(model, "0", lambda module, x: x * module.weight + 1, x)
    first.undo()
    assert (second.largest_difference, model(x)[0].item()) == (1, 3)
    second.undo(), second.undo()
    assert (model(x)[0].item(), "forward" in vars(model[0])) == (2, False)


@pytest.mark.parametrize(
    ("target", "fn", "error", "message"),
    [
        ("Nope", torch.neg, InputError, "Its classes are BatchNorm1d, Double"),
        ("4.0", torch.sum, CheckError, "nothing was replaced"),
        ("1", lambda x: 1 / 0, ZeroDivisionError, "division"),
        ("4.0", lambda x: x.log(), CheckError, "NaN"),
        ("4.0", lambda x: x.double(), CheckError, "float64"),
        ("0.unused", torch.neg, CheckError, "never called"),
    ],
)
def test_a_replacement_that_fails_leaves_the_model_alone(model, device, target, fn, error, message):
    model[0].unused = nn.Identity()
    with pytest.raises(error, match=message):
        wb.replace(model, target, fn, torch.randn(4, 16, device=device))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.slow
def test_a_replacement_with_no_backward_refuses_to_train(model, scale, device):
    wb.replace(model, Double, scale, x := torch.randn(4, 16, device=device))
    with pytest.raises(RuntimeError, match="has no backward"):
        model(x)


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Block(nn.Module):
    def __init__(self, branch, sharpness):
        super().__init__()
        self.norm, self.qkv, self.attention = nn.RMSNorm(32, 1e-6), nn.Linear(32, 96), Attention()
        self.act, self.out, self.branch, self.sharpness = nn.SiLU(), nn.Linear(32, 32), branch, sharpness

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.branch * self.out(self.act(self.attention(q * self.sharpness, k, v)))


def transformer(depth, dtype, device, branch=1.0, sharpness=1.0):
    """Returns a model and its input."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(branch, sharpness) for _ in range(depth)))
    return model.to(device, dtype), torch.randn(1, 2, 16, 32).to(device, dtype)


def quietly(*args):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return wb.replace(*args)


def test_a_function_that_is_far_off_warns_comes_first_and_gets_no_verdict(device):
    model, x = nn.Sequential(nn.Identity(), nn.ReLU()), torch.rand(8, 16, device=device)
    with pytest.warns(UserWarning, match="far off: the output of module 1 has a relative error of 101,") as caught:
        change = wb.replace(model, nn.ReLU, lambda x: -100 * x, x)
    assert caught[0].filename == __file__
    assert str(change).startswith(f"Far off: {change.error}\n")
    assert change._repr_html_().startswith("<p><strong>Far off")
    assert not any(words in str(change) for words in ("as fast", "within noise"))
    change.undo()
    with pytest.raises(UserWarning):
        quietly(model, nn.ReLU, lambda x: -100 * x, x)
    assert torch.equal(model(x), x)


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(torch.float64, 1 + 1e-6), (torch.float32, 1.01), (torch.float16, 1.02), (torch.bfloat16, 1.1)],
)
@pytest.mark.slow
def test_a_residual_hides_no_error_that_the_dtype_can_show(dtype, factor):
    model, x = transformer(4, dtype, "cpu", branch=1e-3)
    with pytest.warns(UserWarning, match=r"module 2\.act has"):
        change = wb.replace(model, "2.act", lambda x: F.silu(x) * factor, x)
    assert change.relative_difference < (factor - 1) / 50


def test_a_few_wrong_elements_are_far_off():
    def skips_the_last(x):
        return torch.cat([x[:-1], x.new_zeros(1)])

    with pytest.warns(UserWarning, match="far off"):
        change = wb.replace(nn.ReLU(), nn.ReLU, skips_the_last, torch.ones(10_000, dtype=torch.bfloat16))
    assert change.relative_difference == pytest.approx(0.01)


def test_small_errors_that_lean_one_way_add_up():
    model, x = nn.Sequential(*(nn.ReLU() for _ in range(32))), torch.rand(256).bfloat16()
    with pytest.warns(UserWarning, match="the model's output has"):
        change = wb.replace(model, nn.ReLU, lambda x: x * 1.025, x)
    assert change.relative_difference == pytest.approx(1.025**32 - 1, rel=0.1)


@pytest.mark.parametrize(
    ("target", "fn"),
    [
        (nn.SiLU, lambda x: x / (1 + (-x).exp())),
        (nn.RMSNorm, lambda module, x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * module.weight),
        (Attention, lambda q, k, v: (q @ k.mT / 32**0.5).softmax(-1) @ v),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.slow
def test_rounding_differently_is_not_far_off_even_where_depth_magnifies_it(target, fn, dtype, device):
    model, x = transformer(24, dtype, device, branch=4, sharpness=50)
    change = quietly(model, target, fn, x)
    assert change.error is None
    assert "as fast" in str(change) or "within noise" in str(change)


def test_comparing_a_module_leaves_the_models_cache_and_inputs_as_they_were():
    class Cache:
        length = 0

    class Step(nn.Module):
        def forward(self, x, cache):
            cache.length += 1
            return x.add_(cache.length)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = Step()

        def forward(self, x):
            out = self.step(self.step(x, cache := Cache()), cache)
            assert (cache.length, out.item()) == (2, 3)
            return out

    assert quietly(Model(), Step, Step.forward, torch.zeros(1)).largest_difference == 0


@pytest.mark.slow
def test_the_emulators_time_is_no_verdict_and_is_stored_as_such(scale):
    with jk.use("emulate"):
        change = quietly(nn.Sequential(Double()), Double, scale, torch.randn(4, 16))
    assert "ran in the emulator" in str(change)
    assert not any(words in str(change) for words in ("as fast", "within noise"))
    before, after = TypeAdapter(list[Run]).dump_python([change.before, change.after], mode="json")
    assert (before.pop("backend"), after["backend"]) == ("torch", "emulate")
    assert not TypeAdapter(Run).validate_python(before).emulated


def test_a_function_that_wants_the_module_by_another_name_is_told_the_rule():
    with pytest.raises(TypeError, match="called `module` or `self`"):
        wb.replace(torch.nn.Sequential(torch.nn.ReLU()), "ReLU", lambda layer, x: x.relu(), torch.randn(3))
