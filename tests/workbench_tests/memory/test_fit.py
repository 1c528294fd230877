"""On a CPU, `fit` plans, pins, copies and swaps as on a card. Only the streams do nothing."""

import copy
import functools
import re
import threading
from types import SimpleNamespace

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import jit_kernels as jk
import workbench as wb
from workbench.errors import InputError
from workbench.measure.tensors import tensor_leaves
from workbench.measure.timers import timer_for
from workbench.memory import pinning
from workbench.memory.fitting.inputs import moved_to
from workbench.patches.diffusers import tiny_models

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error::jit_kernels.FallbackWarning")]
KIB, MIB = 2**10, 2**20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attention(*[self.norm(x) * 1 for _ in range(3)], need_weights=False)[0]
        return x + self.mlp(x)


class Model(nn.Module):
    """Its weights are 192 KiB a block."""

    def __init__(self, blocks=16, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.eval()

    def forward(self, x, skip=0.0):
        for index, block in enumerate(self.blocks):
            x = x if skip and index % 3 else block(x)
        return x


def tokens(count=8):
    return torch.randn(1, count, 64, generator=torch.Generator().manual_seed(count))


def streamed(model):
    return [weight for weight in model.parameters() if pinning.is_pinned(weight)]


def nbytes(weights):
    return sum(weight.nbytes for weight in weights)


class HostWeightsOnlyCopied(TorchDispatchMode):
    """A card cannot compute with a tensor that is on the host."""

    def __init__(self, model):
        super().__init__()
        self.host, self.copied = {weight.data_ptr() for weight in streamed(model)}, 0
        assert self.host

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for tensor in tensor_leaves((args, kwargs)):
            if tensor.untyped_storage().data_ptr() in self.host and not re.search("detach|shallow|empty", op.name()):
                assert op is torch.ops.aten.copy_.default
                self.copied += tensor.nbytes
        return op(*args, **(kwargs or {}))


def assert_streams_exactly(model, run, expected):
    assert torch.equal(run(), expected)
    with HostWeightsOnlyCopied(model) as mode:
        run()
    assert mode.copied >= nbytes(streamed(model))
    assert torch.equal(run(), expected)


@pytest.mark.parametrize("budget", [400 * KIB, MIB, 2 * MIB, 3 * MIB])
def test_results_are_exact_and_the_budget_is_kept_and_used(fit, budget):
    model, x = Model(), tokens()
    expected = model(x)
    fit(model, budget)
    assert_streams_exactly(model, lambda: model(x), expected)
    peak = (
        timer_for(x.device).peak_bytes(lambda: lambda: model(x)) + nbytes(model.parameters()) - nbytes(streamed(model))
    )
    assert budget - 128 * KIB < peak <= budget
    assert pinning.pinned_bytes() == nbytes(streamed(model))


def test_a_model_that_fits_streams_nothing(fit):
    model = Model()
    fitted = fit(model)
    assert "Planned at its first call" in str(fitted)
    model(tokens())
    assert streamed(model) == []
    assert "0 B" in str(fitted)


def test_copies_are_spread_over_the_blocks(fit):
    model = Model()
    fit(model, 2 * MIB)
    model(tokens())
    shares = [nbytes(streamed(block)) for block in model.blocks]
    assert shares[0] == 0  # nothing runs before it to hide a copy
    assert 0 < min(shares[1:]) >= max(shares[1:]) - 64 * KIB


def test_it_plans_again_only_for_new_shapes_and_follows_them(fit, dry_runs):
    model = Model()
    expected = {count: model(tokens(count)) for count in (8, 256)}
    fit(model, 2 * MIB)
    sizes = {}
    for count in (8, 8, 256, 8, 256):
        assert torch.equal(model(tokens(count)), expected[count])
        assert sizes.setdefault(count, nbytes(streamed(model))) == nbytes(streamed(model))
    assert len(dry_runs) == 2
    assert sizes[256] > sizes[8] + 512 * KIB


def test_similar_shapes_alternate_without_moving_weights(fit):
    model = Model()
    fit(model, 3 * MIB)
    model(tokens(8)), model(tokens(9))
    addresses = [weight.data_ptr() for weight in model.parameters()]
    for count in (8, 9, 8):
        model(tokens(count))
        assert addresses == [weight.data_ptr() for weight in model.parameters()]


def test_blocks_may_be_skipped_or_run_against_the_plan(fit):
    for first, second in ((0.0, 1.0), (1.0, 0.0)):  # floats do not make it plan again
        model, x = Model(), tokens()
        expected = model(x, second)
        fit(model, 600 * KIB)
        model(x, first)
        with HostWeightsOnlyCopied(model):
            assert torch.equal(model(x, second), expected)


def test_a_weight_that_is_read_elsewhere_or_written_stays_on_the_card(fit):
    class Odd(Model):
        def forward(self, x):
            self.blocks[2].mlp[0].weight.mul_(0.5)
            return super().forward(x) @ self.blocks[1].mlp[2].weight

    model, twin = Odd(), Odd()
    fit(model, 600 * KIB)
    for _ in range(2):
        assert torch.equal(model(tokens()), twin(tokens()))
    with HostWeightsOnlyCopied(model):
        model(tokens())


def test_the_dry_run_leaves_no_trace(fit):
    class Stateful(Model):
        def forward(self, x):
            self.table = getattr(self, "table", torch.ones_like(x))
            self.seen.append(torch.rand(1).item())
            return super().forward(x + self.table)

    model, outputs = Stateful(), []
    model.seen = []
    model.blocks[1].register_forward_hook(lambda *hook: outputs.append(hook[2].device.type))
    fit(model, MIB)
    torch.manual_seed(3)
    model(tokens())
    assert (model.table.device.type, outputs) == ("cpu", ["cpu"])
    assert model.seen == [torch.rand(1, generator=torch.Generator().manual_seed(3)).item()]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_leaves_the_model_whole(fit, error):
    model, x = Model(), tokens()
    expected, weights = model(x), copy.deepcopy(model.state_dict())
    fit(model, MIB)

    def interrupt(*_):
        raise error

    with model.blocks[7].mlp[1].register_forward_hook(interrupt), pytest.raises(error):
        model(x)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
    assert_streams_exactly(model, lambda: model(x), expected)


def test_undo_restores_a_model_that_trains_and_copies(fit):
    model, x = Model(), tokens()
    expected, fitted = model(x), fit(model, MIB)
    with torch.inference_mode():
        assert torch.equal(model(x), expected)
    with pytest.raises(InputError, match="cannot be copied or pickled"):
        copy.deepcopy(model)
    fitted.undo(), fitted.undo()
    assert ("forward" in vars(model), pinning.pinned_bytes()) == (False, 0)
    with torch.enable_grad():
        copy.deepcopy(model)(x).sum().backward()
        model(x).sum().backward()
    assert torch.equal(model(x), expected)


def test_a_model_made_in_inference_mode_is_streamed(fit):
    with torch.inference_mode():
        model, x = Model(), tokens()
        expected = model(x)
        fit(model, MIB)
        assert_streams_exactly(model, lambda: model(x), expected)


def test_changed_weights_are_used(fit):
    model, twin, x = Model(), Model(), tokens()
    fit(model, MIB)
    model(x)
    for each in model, twin:
        each.blocks[3].mlp[0].weight.data += 1
        each.blocks[4].mlp[0].weight.data = each.blocks[4].mlp[0].weight.data * 2
        each.blocks[5].mlp[2].weight = nn.Parameter(torch.ones(64, 256))
    assert_streams_exactly(model, lambda: model(x), twin(x))


def test_it_works_where_it_cannot_pin(fit, monkeypatch):
    model, x = Model(), tokens()
    expected = model(x)
    monkeypatch.setattr(pinning, "_register", lambda *_: pinning.pinned_bytes() < MIB)
    fit(model, MIB)
    with pytest.warns(jk.FallbackWarning, match="cannot pin 1.\\d+ MiB") as caught:
        assert all(torch.equal(model(x), expected) for _ in range(2))
    assert len(caught) == 1


def test_autocast_keeps_no_copy_of_the_weights(fit):
    model, x = Model(), tokens()
    with torch.autocast("cpu"):
        expected = model(x)
    fit(model, MIB)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), expected)
    with torch.autocast("cpu"):
        assert timer_for(x.device).peak_bytes(lambda: lambda: model(x)) < MIB
        assert torch.is_autocast_cache_enabled()


def test_threads_take_turns(fit):
    model, results = Model(), {}
    expected = {count: model(tokens(count)) for count in (8, 16, 24)}
    fit(model, MIB)
    run = torch.no_grad()(lambda count: results.update({count: model(tokens(count))}))
    threads = [threading.Thread(target=run, args=[count]) for count in expected]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_activations_that_do_not_fit_are_chunked(fit, fused):
    fused_budget = (2700 if torch.__version__ >= "2.14" else 2950) * KIB  # with 2.11, the model's peak is higher
    model, x, budget = Model(2), tokens(1001), fused_budget if fused else 4 * MIB
    with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * fused]):
        expected, timer = model(x), timer_for(x.device)
        assert timer.peak_bytes(lambda: lambda: model(x)) + 2 * x.nbytes > budget
        fit(model, budget)
        with pytest.warns(jk.FallbackWarning, match=r"runs feed-forward layers in \d+ chunks.*not bit for bit"):
            torch.testing.assert_close(model(x), expected)
        assert timer.peak_bytes(lambda: lambda: model(x)) <= budget


def test_a_budget_that_is_too_small_names_one_that_works(fit):
    model, x = Model(), tokens()
    fitted = fit(model, 100 * KIB)
    with pytest.raises(InputError, match=r"needs a budget of (\d+ KiB), and has 100 KiB") as caught:
        model(x)
    fitted.undo()
    fit(model, caught.value.args[0].split("budget of ")[1].split(",")[0])
    with pytest.warns(jk.FallbackWarning, match="chunks"):
        torch.testing.assert_close(model(x), Model()(x))


def test_a_call_that_depends_on_values_is_streamed_with_a_warning(fit):
    class Routed(Model):
        def forward(self, x):
            return super().forward(x if super().forward(x).sum() > 0 else -x)

    model, x = Routed(), tokens()
    expected = model(x)
    fit(model, 2 * MIB)
    with pytest.warns(jk.FallbackWarning, match=r"cannot predict .* test_fit.py:\d+ depends on values"):
        assert_streams_exactly(model, lambda: model(x), expected)


def test_a_wrong_input_raises_the_models_own_error(fit):
    model = Model()
    fit(model, MIB)
    with pytest.warns(jk.FallbackWarning), pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.ones(1, 8, 63))


def test_what_is_not_supported_is_refused_by_name(fit, monkeypatch):
    fit(model := Model(), MIB)
    with torch.enable_grad(), pytest.raises(InputError, match=r"does not support training.*no_grad"):
        model(tokens())
    with pytest.raises(InputError, match="fitted already"):
        fit(model)
    with pytest.raises(InputError, match="accelerate offloads"):
        fit(accelerate.cpu_offload(Model(), "cpu"))
    (grouped := tiny_models.example("flux")[0]).enable_group_offload("cpu", num_blocks_per_group=1)
    with pytest.raises(InputError, match="group offloading"):
        fit(grouped)
    with pytest.raises(InputError, match="is compiled"):
        fit(torch.compile(Model()))
    with pytest.raises(InputError, match="meta device"):
        fit(Model().to("meta"))
    with pytest.raises(InputError, match="not a str"):
        fit("flux")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(InputError, match="does not support MPS"):
        wb.memory.fit(Model(), device="mps")


def test_the_default_budget_is_what_windows_allows(monkeypatch):
    reading = SimpleNamespace(free=7 * 2**30)  # tests of `capacity` show that this is within Windows' budget
    monkeypatch.setattr("workbench.memory.fitting.api.capacity", lambda device: reading)
    assert wb.memory.fit(Model(), device="cpu").budget == 6.5 * 2**30


def test_a_model_writes_to_the_callers_own_dict(fit):
    class Remembers(nn.Linear):
        def forward(self, x, cache):
            cache["last"] = super().forward(x) + cache.get("last", 0)
            return cache["last"]

    fit(model := Remembers(64, 64), MIB)
    first = model(tokens(), cache := {})
    assert torch.equal(model(tokens(), cache), 2 * first)


def test_inputs_that_must_move_stay_one_tensor_and_writes_reach_the_callers_containers():
    x, untouched = torch.ones(2), [torch.ones(2, device="meta")]
    log, kept = [x], {"x": x}
    with moved_to(torch.device("meta"), (x, log, kept, untouched)) as (a, moved_log, moved_kept, same):
        assert (a.is_meta, a is moved_log[0] is moved_kept["x"], same is untouched) == (True, True, True)
        moved_log.append("written")
    assert (log[1:], kept["x"] is x) == (["written"], True)


def test_a_budget_above_what_is_free_is_cut_with_a_warning(fit):
    with pytest.warns(jk.FallbackWarning, match="fit keeps to"):
        assert fit(Model(2), "1000TiB").budget < wb.memory.capacity("cpu").total


def test_a_weight_is_on_the_card_where_its_device_is_read_or_a_view_of_it_is_returned(fit):
    class Table(nn.Linear):
        def forward(self, count):
            return self.weight[:count]

    class Curious(Model):
        def __init__(self):
            super().__init__()
            self.table = Table(64, 512)

        def forward(self, x):
            rows = self.table(2)
            return super().forward(x + rows[0]), rows, self.blocks[-1].mlp[0].weight.device

    fit(model := Curious(), MIB)
    assert torch.equal(model(tokens())[1], model.table.weight[:2])
    assert not any(map(pinning.is_pinned, (model.table.weight, model.blocks[-1].mlp[0].weight)))
    assert pinning.is_pinned(model.blocks[-2].mlp[0].weight)


def test_a_table_under_lru_cache_keeps_no_meta_tensor_and_a_scale_is_planned_for(fit):
    class Upsamples(nn.Linear):
        @functools.lru_cache  # noqa: B019
        def table(self):
            return self.bias + 1

        def forward(self, x, scale):
            return nn.functional.interpolate(x + self.table(), scale_factor=scale)

    fit(model := Upsamples(64, 64), MIB)
    assert not model(tokens(), 2.0).is_meta
    with pytest.raises(InputError, match="needs a budget"):
        model(tokens(), 1000.0)


def test_compiling_it_afterwards_runs_it_uncompiled_with_a_warning(fit):
    expected = (model := Model())(tokens())
    fit(model, MIB)
    with pytest.warns(jk.FallbackWarning, match="runs uncompiled") as caught:
        assert torch.equal(torch.compile(model, backend="eager")(tokens()), expected)
    assert len(caught) == 1
    assert streamed(model)
