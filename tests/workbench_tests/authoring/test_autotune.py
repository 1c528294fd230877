"""With no GPU, CPU tensors are given a card's name, and the search, the checks and the files are the real ones."""

import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import jit_kernels as jk
import workbench as wb
from jit_kernels.user_ops import tuned
from workbench.authoring import winner_cache
from workbench.authoring.fingerprint import Fingerprint
from workbench.errors import CheckError, InputError

GRID = {"passes": [200, 1], "pack": [4, 1]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(winner_cache, "cache_root", lambda: tmp_path)
    return tmp_path / "autotune"


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(name="Card A")
    monkeypatch.setattr(tuned, "card_of", lambda _: card.name)
    return card


def double(x, passes, pack, by=2.0):
    """Leaves out the tail that fills no pack."""
    out, end = torch.zeros_like(x), len(x) - len(x) % pack
    for _ in range(passes):
        out[:end] = by * x[:end]
    return out


def reference(x, by=2.0):
    return by * x


def test_a_default_shares_its_winner_whether_it_is_passed_or_not(card):
    def flagged(x, causal=False, passes=1, pack=1):
        return double(x, passes, pack)

    fn = wb.autotune(flagged, lambda x, causal=False: 2 * x, GRID)
    fn(torch.ones(4)), fn(torch.ones(4), causal=False), fn(torch.ones(4), False)
    assert len(fn.winners) == 1
    fn(torch.ones(4), causal=True)
    assert len(fn.winners) == 2


def test_meta_tensors_are_refused_by_name():
    with pytest.raises(InputError, match=r"meta tensors. An op from wb.define_op"):
        wb.autotune(double, reference, GRID)(torch.ones(4, device="meta"))


def test_with_no_gpu_it_takes_the_first_right_choice_and_keeps_nothing(folder):
    fn = wb.autotune(double, reference, GRID)
    assert [fn(torch.ones(n), by=3.0).tolist() for n in (4, 5)] == [[3] * 4, [3] * 5]
    assert [each.choice for each in fn.winners] == [{"passes": 200, "pack": 4}, {"passes": 200, "pack": 1}]
    assert not folder.exists()
    assert "is not kept" in str(fn)
    with pytest.raises(CheckError, match="no choice is right"):
        wb.autotune(double, torch.neg, GRID)(torch.ones(4))
    with pytest.raises(TypeError, match="pack is tuned"):
        fn(torch.ones(4), pack=1)


@pytest.mark.slow
def test_the_winner_is_kept_for_each_card_dtype_and_range_of_sizes(card, folder):
    first = wb.autotune(double, reference, GRID)
    first(torch.randn(1024))
    ((file,), (winner,)) = list(folder.glob("*/*.json")), first.winners
    assert (winner.card, winner.inputs, winner.choice["passes"]) == ("Card A", "float32[<=1024 %16]", 1)
    assert json.loads(file.read_text())["version"] == 1

    def searches(x, **changes):
        vars(card).update(changes)
        (again := wb.autotune(double, reference, GRID))(x)
        return len(again.tunings)

    assert [searches(torch.randn(n)) for n in (1024, 528, 1040)] == [0, 0, 1]
    assert searches(torch.randn(1024).double()) == searches(torch.randn(1024), name="Card B") == 1


def test_a_repeated_shape_costs_no_check():
    checks = []
    fn = wb.autotune(double, lambda x: checks.append(None) or 2 * x, GRID)
    fn(torch.randn(8))
    checks.clear()
    fn(torch.randn(8))
    assert not checks


@pytest.mark.slow
def test_a_winner_that_is_wrong_at_another_size_of_its_range_is_not_used_there(card):
    def launch(x, limit):
        return torch.cat([2 * x[:limit], x[limit:]]) if limit else double(x, 200, 1)

    fn = wb.autotune(launch, reference, {"limit": [0, 48]})
    assert [fn(torch.ones(n)).sum() for n in (48, 64)] == [96, 128]
    assert [each.choice["limit"] for each in fn.winners] == [48, 0]


def test_a_warm_up_on_zeros_lets_no_wrong_choice_win():
    fn = wb.autotune(double, reference, GRID)
    assert not fn(torch.zeros(5)).any()
    assert fn(torch.arange(5.0)).tolist() == [0, 2, 4, 6, 8]


def test_a_changed_setting_is_checked_again_but_a_log_is_no_setting():
    settings, log, checks = SimpleNamespace(packs={"big": 4}), [], []

    def launch(x, pack):
        log.append(pack)
        return double(x, 1, settings.packs.get(pack, 1))

    fn = wb.autotune(launch, lambda x: checks.append(None) or 2 * x, {"pack": ["big", "small"]})
    fn(x := torch.arange(4.0))
    checks.clear()
    fn(x)
    assert not checks
    settings.packs["big"] = 3
    assert fn(x).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("mutates", [[0], ["total"]])
def test_mutated_inputs_are_known_however_they_are_passed(mutates):
    def add(total, x, block=1):
        total += x

    fn, total = wb.autotune(add, add, {"block": [1]}, mutates=mutates), torch.zeros(2)
    fn(total, torch.ones(2))
    fn(x=torch.ones(2), total=total)
    assert (total.tolist(), len(fn.winners)) == ([2, 2], 1)


@pytest.mark.parametrize("key", ["totl", "block", 2, -1])
def test_mutates_that_names_no_input_is_refused_with_the_inputs_names(key):
    def add(total, x, **config):
        total += x

    with pytest.raises(InputError, match=rf"mutates is \[{key!r}\].*: total, x\."):
        wb.autotune(add, add, {"block": [1]}, mutates=[key])(torch.zeros(2), torch.ones(2))


def test_a_wrapper_may_mutate_an_input_that_the_wrapped_function_lacks():
    @functools.wraps(lambda x, block: None)
    def into(x, out, block=1):
        out.copy_(2 * x)

    wb.autotune(into, into, {"block": [1]}, mutates=[1])(torch.ones(2), out := torch.zeros(2))
    assert out.tolist() == [2, 2]


@pytest.mark.parametrize("damage", [b"", b"{", b"\xff\0", b'{"version": 2, "card": "", "inputs": ""}', b"[]"])
@pytest.mark.slow
def test_a_damaged_file_is_tuned_again(card, folder, damage):
    wb.autotune(double, reference, GRID)(torch.randn(8))
    next(folder.glob("*/*.json")).write_bytes(damage)
    (again := wb.autotune(double, reference, GRID))(torch.randn(8))
    assert len(again.tunings) == len(again.winners) == 1


def test_a_cache_that_cannot_be_written_warns_and_the_call_goes_on(card, folder):
    folder.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="will tune again"):
        assert wb.autotune(double, reference, GRID)(torch.ones(4)).sum() == 8


def test_the_search_leaves_the_callers_tensors_and_random_numbers_alone(card):
    def increment(x, passes=1):
        x += 1

    x, state = torch.zeros(64), torch.get_rng_state()
    with torch.inference_mode():
        wb.autotune(increment, increment, {"passes": [1, 2]}, mutates=[0])(x)
    assert x.unique().tolist() == [1]
    assert torch.equal(torch.get_rng_state(), state)


SOURCE = "__global__ void scale(const float* x, float* y) {{ y[threadIdx.x] = {} * x[threadIdx.x]; }}"


@pytest.mark.slow
def test_an_edited_kernel_gets_no_old_winner_however_it_is_reached(card, device):
    loaded = [jk.load_source(SOURCE.format(factor)).scale for factor in ("2", "2.0f")]
    kernel, kernels = loaded[0], iter(())

    def by_name(x, block):
        kernel[1, block](x, y := torch.empty_like(x))
        return y

    def out_of_sight(x, block):
        next(kernels)[1, block](x, y := torch.empty_like(x))
        return y

    fn, x = wb.autotune(by_name, reference, {"block": [32]}), torch.randn(32, device=device)
    fn(x)
    before, kernel = dict(fn.tunings), loaded[1]
    fn(x)
    assert [fn.tunings[sizes] is not tuning for sizes, tuning in before.items()] == [True]

    searches = []
    for index in (0, 0, 1):
        kernels = iter([loaded[index]] * 10000)
        (fn := wb.autotune(out_of_sight, reference, {"block": [32]}))(x)
        searches.append(len(fn.tunings))
    assert searches == [1, 0, 1]


def digest(text):
    exec(text, namespace := {"__name__": "notebook"})
    return Fingerprint(namespace["fn"]).digest


@pytest.mark.parametrize(
    "text",
    [
        "def fn(x): return x + {}",
        "BLOCK = {}\ndef fn(x): return x + BLOCK",
        "def fn(x, block={}): return x + block",
        "def helper(x): return [v + {} for v in x]\ndef fn(x): return helper(x)",
        "table = dict(a=[lambda x: x + {}])\ndef fn(x): return table['a'][0](x)",
        "class Launcher:\n def __call__(self, x): return self.go(x)\n def go(self, x): return x + {}\nfn = Launcher()",
        "import functools\nfn = functools.partial(lambda x, n: x + n, n={})",
        "import torch\n@torch.no_grad()\ndef fn(x): return x + {}",
    ],
)
def test_the_fingerprint_follows_the_code(text):
    assert digest(text.format(1)) == digest("# a comment\n" + text.format(1)) != digest(text.format(2))


def test_a_counter_is_not_code():
    text = "calls = {}\ndef fn(x):\n global calls\n calls += 1"
    assert digest(text.format(1)) == digest(text.format(2))


@pytest.mark.slow
def test_it_tunes_inside_a_compiled_op(card):
    op = wb.define_op(fn := wb.autotune(double, reference, GRID), reference, torch.randn(8))
    compiled = torch.compile(lambda x: op(x, by=3.0) + 1, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(33)).tolist() == [4] * 33
    assert len(fn.tunings) == 2


PROCESS = """
import torch, workbench as wb
from jit_kernels.user_ops import tuned
tuned.card_of = lambda _: "Card A"
def double(x, block):
    return 2 * x if "b" in {"a", "b", "c"} else x
fn = wb.autotune(double, lambda x: x + x, {"block": [1, 2, 3, 4]})
fn(torch.randn(64))
print(len(fn.tunings), fn.winners[0].choice["block"], len(fn.winners))
"""


@pytest.mark.slow
def test_processes_that_start_at_once_search_once_and_agree(tmp_path):
    environment = {**os.environ, "JIT_KERNELS_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", PROCESS]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    searches, blocks, counts = zip(*(each.communicate()[0].split() for each in processes), strict=True)
    assert (sorted(searches), len(set(blocks)), set(counts)) == (["0", "0", "1"], 1, {"1"})


def test_an_exported_dispatcher_takes_the_nearest_winner_that_is_allowed():
    winners = [
        tuned.Winner("", "float32[<=16, <=64 %16]", {"pack": 4}),
        tuned.Winner("", "float32[<=4096, <=64 %16]", {"pack": 2}),
        tuned.Winner("", "float16[<=16, <=64 %16]", {"pack": 8}),
    ]
    fn = tuned.Pretuned(lambda x, pack: pack, winners, [lambda x, pack: x.shape[-1] % pack == 0])
    inputs = torch.ones(32, 64), torch.ones(2, 999, 64), torch.ones(4096, 64).half(), torch.ones(16, 6)
    assert list(map(fn, inputs)) == [4, 2, 8, 2]
    with pytest.raises(ValueError, match="no choice that meets its constraints"):
        fn(torch.ones(7))


@pytest.mark.gpu
def test_on_a_card_a_known_shape_is_captured_in_a_graph_and_a_new_one_is_refused():
    fn, x, other = wb.autotune(double, reference, GRID), torch.ones(64, device="cuda"), torch.ones(9, device="cuda")
    fn(x)
    assert fn.winners[0].card == torch.cuda.get_device_name()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fn(x)
        with pytest.raises(ValueError, match="Call it once before"):
            fn(other)
    x.fill_(3)
    graph.replay()
    assert out.unique().tolist() == [6]
