"""`wb.bench`: times functions against each other, and against the device's memory bandwidth or peak FLOP/s."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from workbench.errors import CheckError, InputError
from workbench.measure.check import Check, check_against
from workbench.measure.expected import CheckOptions, Expected, Function, Inputs, prepare_forward, run_reference
from workbench.measure.input_sets import InputSets, new_inputs
from workbench.measure.machine import device_name
from workbench.measure.peaks import dtype_name, peak_flops
from workbench.measure.rounds import Candidate, CandidateError, Sampler, run_rounds
from workbench.measure.scaling import Scaling, size_grid
from workbench.measure.tensors import seeded_grad_output, tensor_leaves, touched_bytes
from workbench.measure.timers import Call, Timer, timer_for
from workbench.measure.timings import DEFAULT_ROUNDS, MIN_ROUNDS, Benchmark

Candidates = Mapping[str, Function]
Count = int | Callable[..., int] | None

# Calls rotate over input sets that move this many bytes in all, so that none finds its data in the cache.
_ROTATION_BYTES = {"cpu": 30e6, "cuda": 600e6, "mps": 300e6}
_MAX_INPUT_SETS = 48  # the driver's queue must hold all the launches of one pass
_MAX_PASS_US = 50e3  # a longer pass over the sets would add no precision
_MIN_FLOPS_PER_BYTE = 2  # no device is compute-bound below this arithmetic intensity


@overload
def bench(candidates: Candidates, make_inputs: Function, *, sizes: None = None, **options: Any) -> Benchmark: ...
@overload
def bench(
    candidates: Candidates, make_inputs: Function, *, sizes: Mapping[str, Iterable[Any]], **options: Any
) -> Scaling: ...
def bench(  # type: ignore[misc]  # the overloads leave the options to this signature
    candidates: Candidates,
    make_inputs: Function,
    *,
    reference: Function | None = None,
    ulps: float | None = None,
    relative: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    mutates: Collection[int] = (),
    backward: bool = False,
    nbytes: Count = None,
    flops: Count = None,
    ceiling: bool = True,
    rounds: int = DEFAULT_ROUNDS,
    title: str = "Benchmark",
    sizes: Mapping[str, Iterable[Any]] | None = None,
) -> Benchmark | Scaling:
    """Checks every candidate, then times them all in interleaved rounds, and checks what the timed calls return.

    Args:
        candidates: the functions to compare, by name. All take the same inputs.
        make_inputs: returns a tensor or a tuple of arguments, with new values on every call.
        reference: run in float64, as in `wb.check`. Without it, the others are checked against the first candidate.
        ulps, relative, atol, rtol, mutates: as in `wb.check`.
        backward: check and time the gradients of the inputs that require them, without the forward pass.
        nbytes: the fewest bytes that a call must read and write; by default its inputs and outputs, once each.
        flops: the FLOPs of a call; by default those of the reference's matmuls, convolutions and attention.
        ceiling: also find the shortest time that those bytes and FLOPs allow on this device.
        rounds: how many samples to take of each candidate; at least 6.
        sizes: keyword arguments for `make_inputs`, as in `{"n": [2**16, 2**20]}`. Every combination is measured, and
            the result is a `Scaling`. `nbytes` and `flops` are then functions of the same keywords.
    """
    if not isinstance(candidates, Mapping) or not candidates or not all(map(callable, candidates.values())):
        raise InputError('candidates maps names to functions, as in {"eager": f, "mine": g}.')
    if not isinstance(rounds, int) or rounds < MIN_ROUNDS:
        raise InputError(f"rounds is {rounds!r}; a 95% interval needs at least {MIN_ROUNDS}.")
    options = CheckOptions(ulps, relative, mutates, atol, rtol)
    measure = partial(_measure, candidates, reference, options, backward=backward, ceiling=ceiling, rounds=rounds)
    if sizes is None:
        return measure(make_inputs, title, _count("nbytes", nbytes, {}), _count("flops", flops, {}))

    grid, benchmarks = size_grid(sizes, make_inputs), []
    for label, size in grid.items():
        counts = _count("nbytes", nbytes, size), _count("flops", flops, size)
        try:
            benchmarks.append(measure(partial(make_inputs, **size), f"{title}, {label}", *counts))
        except CheckError as error:
            raise CheckError(f"at {label}, {error}") from None
    return Scaling(title, tuple(grid.values()), tuple(benchmarks))


def _count(name: str, count: Count, size: Mapping[str, Any]) -> int | None:
    if size and isinstance(count, int):
        raise InputError(f"{name} changes with the sizes, so give a function, as in lambda {', '.join(size)}: ...")
    value: Any = count(**size) if callable(count) else count
    if value is not None and not (isinstance(value, int) and value > 0):
        raise InputError(f"{name} is {value!r}; give a whole number, above 0.")
    return value


def _measure(
    candidates: Candidates,
    reference: Function | None,
    options: CheckOptions,
    make_inputs: Callable[[], Any],
    title: str,
    nbytes: int | None,
    flops: int | None,
    *,
    backward: bool,
    ceiling: bool,
    rounds: int,
) -> Benchmark:
    started, inputs, first = time.perf_counter(), new_inputs(make_inputs), next(iter(candidates))
    device, prepare = device_of(inputs), _prepare_backward if backward else prepare_forward
    in_float64 = reference is not None
    expected = run_reference(
        candidates[first] if reference is None else reference, inputs, options, in_float64=in_float64, prepare=prepare
    )
    checks = _check_all(candidates, expected)
    arithmetic = expected.arithmetic  # now, since the calls below may change `inputs`
    flops = flops or arithmetic.matrix_flops.total()
    nbytes = nbytes or _min_bytes(candidates[first], inputs, options.mutates, backward)

    timer = timer_for(device)
    first_call_us = [timer.sample([prepare(fn, inputs)]).device for fn in candidates.values()]
    # On a CPU the slowest candidate sets the pace, since the emulator may be a thousand times slower than torch.
    call_us = max(first_call_us) if device.type == "cpu" else min(first_call_us)
    set_limits = _MAX_INPUT_SETS, _ROTATION_BYTES[device.type] / (nbytes or 1), _MAX_PASS_US / max(call_us, 1)
    set_count = max(2, round(min(set_limits)))
    shortest_us = _shortest_possible_us(expected, nbytes, set_count, timer)
    has_roof = ceiling and flops > _MIN_FLOPS_PER_BYTE * nbytes
    compute_us = _compute_us(expected, flops, device) if has_roof else None

    sets = InputSets(make_inputs, inputs, set_count, expected)
    del expected, inputs  # the reference's outputs are large
    timed = [Candidate(name, fn, sets, checks[name]) for name, fn in candidates.items()]
    copies = _copy_samplers(nbytes, set_count, device) if ceiling else []
    fresh_rounds = run_rounds(timed, copies, sets, timer, rounds, started)
    timings = [candidate.timing(timer) for candidate in timed]
    return Benchmark(
        title,
        device_name(device),
        nbytes,
        min((copy.time() for copy in copies), key=lambda time: time.median, default=None),
        tuple(replace(timing, too_fast=timing.time.median < shortest_us) for timing in timings),
        rounds,
        "the reference in float64" if in_float64 else first,
        flops,
        compute_us,
        fresh_rounds,
    )


def _check_all(candidates: Candidates, expected: Expected) -> dict[str, Check]:
    first, checks = next(iter(candidates)), {}
    for name, fn in candidates.items():
        try:
            checks[name] = check_against(fn, expected)
        except CheckError as error:
            raise CandidateError(name, f"is wrong, so nothing was timed: {error}") from None
        dtypes, first_dtypes = (sorted(output.dtype for output in checks[key].outputs) for key in (name, first))
        if dtypes != first_dtypes:
            raise CheckError(f"{name} returns {dtypes} and {first} {first_dtypes}, so they do not do the same work.")
    return checks


def _prepare_backward(fn: Function, inputs: Inputs) -> Call:
    leaves = [tensor for tensor in tensor_leaves(inputs) if tensor.requires_grad]
    if not leaves:
        raise InputError("backward=True needs an input that requires grad; call .requires_grad_() on one.")
    with torch.enable_grad():
        outputs = [tensor for tensor in tensor_leaves(fn(*inputs)) if tensor.requires_grad]
    if not outputs:
        raise CheckError("no output requires grad, so there is no backward.")
    grad_outputs = [seeded_grad_output(seed, output) for seed, output in enumerate(outputs)]
    return partial(torch.autograd.grad, outputs, leaves, grad_outputs)


def _min_bytes(fn: Function, inputs: Inputs, mutates: Collection[int], backward: bool) -> int:
    """Counts inputs and outputs once each. A backward reads the outputs' gradients and writes the inputs'."""
    read = [t for t in tensor_leaves(inputs) if t.requires_grad] if backward else inputs
    written = {id(t): t for t in tensor_leaves([fn(*inputs), [inputs[position] for position in mutates]])}
    return touched_bytes(read) + touched_bytes(written)


def _copy_samplers(nbytes: int, set_count: int, device: torch.device) -> list[Sampler]:
    """The copy engine wins at some sizes and an elementwise kernel at others; the ceiling is the faster."""
    sources = [torch.rand(max(1, nbytes // 8), dtype=torch.float32, device=device) for _ in range(set_count)]
    return [Sampler(lambda: [x.clone for x in sources]), Sampler(lambda: [partial(x.mul, 2) for x in sources])]


def _shortest_possible_us(expected: Expected, nbytes: int, set_count: int, timer: Timer) -> float:
    """Half the time that it takes to fill as many bytes as a call must write."""
    run = expected.native or expected.exact
    overwritten = tuple(f"input {position}" for position in expected.write_only)
    written = [
        output
        for name, output in run.outputs.items()
        if name not in run.aliases and name.partition("[")[0] in ("output", *overwritten)
    ]
    if not (count := min(nbytes, touched_bytes(written)) // 4):
        return 0.0
    buffer = torch.empty(count, dtype=torch.float32, device=timer.device)
    fill = Sampler(lambda: [partial(buffer.fill_, 1.5)] * set_count)
    return min(fill.sample(timer).device for _ in range(2)) / 2


def _compute_us(expected: Expected, flops: int, device: torch.device) -> float | None:
    """The time of `flops` at the peak rates of the dtypes that the reference multiplies in."""
    floats = [tensor for tensor in tensor_leaves(expected.inputs) if tensor.is_floating_point()]
    if not floats:
        return None
    main = max(floats, key=Tensor.numel).dtype
    counts, seconds = expected.arithmetic.matrix_flops or {(main, False): flops}, 0.0
    for (dtype, tf32), count in counts.items():
        widened = main.itemsize < dtype.itemsize  # by the reference, for accuracy; a kernel need not follow it
        if not (peak := peak_flops(device, dtype_name(main) if widened else "tf32" if tf32 else dtype_name(dtype))):
            return None
        seconds += count / peak
    return 1e6 * seconds * flops / sum(counts.values())


def device_of(inputs: Inputs) -> torch.device:
    devices = {tensor.device for tensor in tensor_leaves(inputs)}
    chosen = {device for device in devices if device.type != "cpu"} or devices
    if len(chosen) != 1 or next(iter(chosen)).type not in _ROTATION_BYTES:
        found = ", ".join(sorted(map(str, chosen))) or "no tensor"
        raise InputError(f"make_inputs must return tensors on one CPU, CUDA, ROCm or MPS device; found {found}.")
    return chosen.pop()
