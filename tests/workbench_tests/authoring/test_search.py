import itertools
import math
import runpy
import statistics
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import jit_kernels as jk
import workbench as wb
from jit_kernels._locks import SharedContext
from jit_kernels.toolchain import launcher, parallel_builds
from workbench import shipped
from workbench.authoring import search
from workbench.authoring.search_strategy import Strategy
from workbench.errors import CheckError, InputError
from workbench.measure.grid import expand_grid


def double(x, tile=1, stages=1):
    return (2 + (tile == 3)) * x


ARGUMENTS = double, lambda x: x + x, lambda: torch.randn(12)


def test_constraints_see_the_choice_and_the_inputs_by_name():
    constraints = [lambda tile, x: len(x) % tile == 0, lambda **choice: choice["tile"] * choice["stages"] == 4]
    tuning = wb.tune(*ARGUMENTS, {"tile": range(1, 100), "stages": range(1, 100)}, constraints=constraints, rounds=6)
    assert sorted(tuning.choices) == ["tile=1, stages=4", "tile=2, stages=2", "tile=4, stages=1"]
    assert not tuning.rejected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"constraints": lambda tile: tile > 5}, InputError, "no choice of the grid meets"),
        ({"constraints": lambda TILE: True}, TypeError, "takes `TILE`, which is none of: x, tile"),
        ({"constraints": "tile > 1"}, InputError, "a function or a list"),
        ({"seconds": 0}, InputError, "above 0"),
    ],
)
def test_bad_search_options(options, error, message):
    with pytest.raises(error, match=message):
        wb.tune(*ARGUMENTS, {"tile": [1, 2]}, **options)


def test_a_time_limit_ends_the_search_and_the_fastest_go_to_the_benchmark(monkeypatch):
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=itertools.count().__next__))  # a second a choice
    monkeypatch.setattr(search, "_quick_time", lambda candidate, *_: float(math.prod(candidate.keywords.values())))
    tuning = wb.tune(*ARGUMENTS, {"tile": range(1, 6), "stages": range(1, 601)}, seconds=29.5, rounds=6)
    assert (len(tuning.choices), len(tuning.screened) + len(tuning.rejected), tuning.untried) == (8, 22, 2970)
    assert max(math.prod(choice.values()) for choice in tuning.choices.values()) <= min(tuning.screened.values())
    assert all(label.startswith("tile=3,") for label in tuning.rejected)
    assert "2970 choices untried" in str(tuning)


def test_a_search_that_has_time_tries_each_choice_once():
    tuning = wb.tune(*ARGUMENTS, {"tile": [1, 2, 3], "stages": [None, "many"]}, seconds=1e6, rounds=6)
    assert (len(tuning.choices), len(tuning.rejected), tuning.untried) == (4, 2, 0)
    with pytest.raises(CheckError, match="no choice of the 1 that there was time for"):
        wb.tune(*ARGUMENTS, {"tile": [3], "stages": range(99)}, seconds=1e-9)


def test_the_strategy_finds_a_valley_that_random_draws_would_miss():
    choices = expand_grid({name: [1, 2, 4, 8, 16] for name in "abcd"}, "", "", 625)

    def best_of_60(seed):
        strategy, times = Strategy(choices, seed), []
        while len(times) < 60:
            for label in strategy.ask(4):
                times.append(1 + sum(abs(math.log2(value / 8)) for value in choices[label].values()))
                strategy.tell(label, times[-1])
        return min(times)

    assert statistics.median(map(best_of_60, range(5))) == 1  # one choice in 625


@pytest.mark.slow
def test_a_tenth_of_the_trials_come_within_5_percent_of_the_best_gemm_recorded_on_an_h100():
    script = runpy.run_path(shipped.ROOT / "benchmarks" / "gemm_search.py")
    rows = script["read"](shipped.DATA / "counters" / "gemm_h100.json")
    found = [script["search"](rows, seed, batch=16) for seed in range(script["SEARCHES"])]
    assert statistics.median(found) <= 1.05 * min(time for _, time in rows)


@pytest.mark.slow
def test_the_choices_kernels_are_built_at_once_and_a_failed_build_rejects_only_its_own(monkeypatch, device):
    kernel = jk.load_source(
        "template <int N> __global__ void twice(const float* x, float* y) {\n"
        "  static_assert(N != 3); y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    )["twice"]
    build, all_started = launcher.Kernel.function, threading.Barrier(3, timeout=120)

    def build_together(self, toolchain):
        all_started.wait()
        return build(self, toolchain)

    def launch(x, N):
        kernel.of(N)[1, len(x)](x, y := torch.empty_like(x))
        return y

    monkeypatch.setattr(parallel_builds, "WORKERS", 3)
    monkeypatch.setattr(launcher.Kernel, "function", build_together)
    tuning = wb.tune(launch, lambda x: x + x, lambda: torch.randn(32, device=device), {"N": [1, 2, 3]}, rounds=6)
    assert sorted(tuning.choices) == ["N=1", "N=2"]
    assert "static assert" in tuning.rejected["N=3"].replace("_", " ")


def test_builds_with_equal_settings_share_them_and_others_wait():
    shared, events = SharedContext(), []

    @contextmanager
    def settings(key):
        events.append(f"set {key}")
        yield key
        events.append(f"restored {key}")

    def build(key):
        with shared.held(key, lambda: settings(key)) as value:
            events.append(f"built {value}")

    with shared.held("a", lambda: settings("a")):
        (other := threading.Thread(target=build, args="b")).start()
        (same := threading.Thread(target=build, args="a")).start()
        same.join()
    other.join()
    assert events == ["set a", "built a", "restored a", "set b", "built b", "restored b"]
