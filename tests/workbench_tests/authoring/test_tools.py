import copy

import pytest
import torch
from torch import nn

import jit_kernels as jk
import workbench as wb
from workbench.errors import CheckError, InputError


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    (path := tmp_path_factory.mktemp("kernel") / "scale.cu").write_text(
        "__global__ void scale(const float* x, float* y, float by, int n) {\n"
        "  const int i = blockIdx.x * blockDim.x + threadIdx.x;\n  if (i < n) y[i] = by * x[i];\n}"
    )
    kernel = jk.load(path).scale

    def scale(x, by=2.0, block=64):
        kernel[max(1, x.numel() // block), block](x, y := torch.empty_like(x), by, x.numel())  # wrong with a remainder
        return y

    return scale


def test_tuning_times_only_the_choices_that_are_right(scale, device):
    grid = {"block": [32, 64, 96, 2048]}
    tuning = wb.tune(scale, lambda x: 2 * x, lambda: torch.randn(256, device=device), grid, rounds=6)
    assert {timing.name for timing in tuning.benchmark.timings} == {"block=32", "block=64"}
    assert "never written" in tuning.rejected["block=96"]
    assert "2048" in tuning.rejected["block=2048"]
    assert tuning.benchmark.verdict(f"block={tuning.best['block']}") == "fastest"
    assert "image/png" in tuning._repr_html_()


@pytest.mark.parametrize(
    ("grid", "error", "words"),
    [
        ({"by": [3.0]}, CheckError, "no choice is right"),
        ({"by": 2}, InputError, "lists"),
        ({"by": range(999)}, InputError, "limit"),
    ],
)
def test_a_grid_that_cannot_be_tuned(scale, device, grid, error, words):
    with pytest.raises(error, match=words):
        wb.tune(scale, lambda x: 2 * x, lambda: torch.randn(64, device=device), grid)


def times(x, by):
    return x * by


def test_an_op_passes_torchs_own_checks_and_compiles_whole(scale, device):
    x = torch.randn(8, 16, device=device, requires_grad=True)
    op = wb.define_op(scale, times, x, 3.0, backward=lambda grad, x, by: scale(grad, by))
    torch.library.opcheck(op, (x.T, 3.0))
    compiled = torch.compile(
        lambda x: op(x.T, 3.0).sin(), fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager"
    )
    compiled(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * (3 * x.detach()).cos())


def test_an_op_with_two_results_and_an_index():
    def both(x, index):
        return x[index], x.sum(0)

    def backward(picked, total, x, index):
        return total.expand_as(x).index_add(0, index, picked)

    op = wb.define_op(
        both, both, x := torch.randn(5, 3, requires_grad=True), index := torch.tensor([4, 1]), backward=backward
    )
    op(x, index)[0].sum().backward()
    assert x.grad[:, 0].tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("fn", "backward", "words"),
    [(torch.add, None, "the result is wrong"), (times, lambda grad, x, by: grad + 0, "the gradient is wrong")],
)
def test_a_wrong_op_is_not_handed_out(fn, backward, words):
    with pytest.raises(CheckError, match=words):
        wb.define_op(fn, times, torch.randn(9), 3.0, backward=backward)


class Double(nn.Module):
    def forward(self, x):
        return (x.repeat(50, 1)[: len(x)] + x).contiguous()


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(16, 16), Double(), nn.BatchNorm1d(16), nn.Dropout(), nn.Sequential(Double())).to(
        device
    )


@pytest.mark.parametrize(("target", "names"), [(Double, ("1", "4.0")), ("Double", ("1", "4.0")), ("4.*", ("4.0",))])
def test_replacing_reports_no_difference_and_less_memory_and_leaves_the_rest(model, scale, device, target, names):
    state = copy.deepcopy(model.state_dict())
    change = wb.replace(model, target, scale, torch.randn(64, 16, device=device))
    assert (change.replaced, change.largest_difference) == (names, 0)
    assert len(names) == 1 or change.after.peak_bytes < change.before.peak_bytes / 10
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state)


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
    ("target", "fn", "error", "words"),
    [
        ("Nope", torch.neg, InputError, "Its classes are BatchNorm1d, Double"),
        ("4.0", torch.sum, CheckError, "nothing was replaced"),
        ("1", lambda x: 1 / 0, ZeroDivisionError, "division"),
        ("4.0", lambda x: x.log(), CheckError, "NaN"),
        ("4.0", lambda x: x.double(), CheckError, "float64"),
        ("0.unused", torch.neg, CheckError, "never called"),
    ],
)
def test_a_replacement_that_fails_leaves_the_model_alone(model, device, target, fn, error, words):
    model[0].unused = nn.Identity()
    with pytest.raises(error, match=words):
        wb.replace(model, target, fn, torch.randn(4, 16, device=device))
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_replacement_with_no_backward_refuses_to_train(model, scale, device):
    wb.replace(model, Double, scale, x := torch.randn(4, 16, device=device))
    with pytest.raises(RuntimeError, match="has no backward"):
        model(x)
