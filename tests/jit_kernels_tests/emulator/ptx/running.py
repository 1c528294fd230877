"""Runs cases on seeded operands, all in one kernel; and reads what a GPU gave for them."""

import random
from pathlib import Path

import numpy
import torch

import jit_kernels as jk

from .cases import as_integer, bits_in
from .exact import FORMATS

RECORD = Path(__file__).with_name("h100.npz")
"""Written by benchmarks/record_instructions.py."""
SAMPLES = 256


def random_bits(kind, rng):
    """Half are edge values. Other floats are mostly of like size, with short fractions, so that there are ties."""
    width = bits_in(kind)
    if kind.endswith("x2"):
        return sum(random_bits(kind.removesuffix("x2"), rng) << at for at in (0, width // 2))
    if kind not in FORMATS:
        edges = [0, 1, -1, 2 ** (width - 1), 2 ** (width - 1) - 1, 31, 32, 33, 64, rng.randrange(70), 2**24 + 1]
        return (rng.choice(edges) if rng.random() < 0.5 else rng.getrandbits(width)) % 2**width
    form = FORMATS[kind]
    one = form.bias << form.fraction_bits
    edges = [
        0,
        1,
        2**form.fraction_bits - 1,
        2**form.fraction_bits,
        one,
        one + 1,
        one - 1,
        form.largest,
        form.largest + 1,
        form.sign - 1,
        form.largest + 2,  # a signalling NaN, and then any NaN
        rng.randrange(form.largest + 1, form.sign),
    ]
    fraction = rng.getrandbits(form.fraction_bits) >> (short := rng.randrange(form.fraction_bits)) << short
    usual = min(form.largest, max(0, one + (rng.randint(-3, 34) << form.fraction_bits) + fraction))
    return rng.choice([rng.choice(edges), usual, usual, rng.randrange(form.sign)]) + rng.choice([0, form.sign])


def operands_of(case):
    rng = random.Random(case.instruction)
    rows = [[random_bits(kind, rng) for kind in case.kinds[1:]] for _ in range(SAMPLES)]
    if case.instruction.startswith(("mul", "fma")) and (form := FORMATS.get(case.kinds[0])):
        # Products just below the smallest normal number, for .ftz: one is so even after rounding, and one is not.
        one, smallest = form.bias << form.fraction_bits, 1 << form.fraction_bits
        rows[:2] = [row[: len(rows[0])] for row in ([one - 1, smallest, 0], [one - 2, smallest + 1, 0])]
    return rows


def kernel_source(cases):
    """Thread i of block c runs case c on `in[c][i]`, which has room for four operands.

    In a case's assembly, GLOBAL is the address of those, and SHARED that of 16 bytes of the thread's own.
    """
    registers = {8: ("short", "h"), 16: ("short", "h"), 32: ("int", "r"), 64: ("long long", "l")}
    lines = [
        "__global__ void run(long long* in, long long* out) {",
        f"const int i = blockIdx.x * {SAMPLES} + threadIdx.x; __shared__ uint4 own[{SAMPLES}];",
        "const int shared = __cvta_generic_to_shared(own + threadIdx.x);",
    ]
    lines.append("in += 4 * i; switch (blockIdx.x) {")
    for index, case in enumerate(cases):
        (ctype, letter), *operands = (registers[bits_in(kind)] for kind in case.kinds)
        text = case.assembly or f"INSTRUCTION {', '.join(f'%{n}' for n in range(len(case.kinds)))};"
        text = text.replace("INSTRUCTION", case.instruction)
        text = text.replace("SHARED", f"%{len(case.kinds)}").replace("GLOBAL", f"%{len(case.kinds) + 1}")
        inputs = [f'"{code}"(({name})in[{n}])' for n, (name, code) in enumerate(operands)]
        inputs += ['"r"(shared)', '"l"(__cvta_generic_to_global(in))']
        statement = f'asm volatile("{text}" : "={letter}"(result) : {", ".join(inputs)} : "memory");'
        lines.append(f"case {index}: {{ {ctype} result; {statement} out[i] = result; break; }}")
    return "\n".join([*lines, "} }"])


def name_of(case):
    return case.assembly.replace("INSTRUCTION", case.instruction) or case.instruction


def results_of(cases, device):
    """The bits of each case's results."""
    padded = [
        [[as_integer(bits, "s64") for bits in (*row, 0, 0, 0, 0)[:4]] for row in operands_of(case)] for case in cases
    ]
    out = torch.zeros(len(cases), SAMPLES, dtype=torch.int64, device=device)
    jk.load_source(kernel_source(cases)).run[len(cases), SAMPLES](torch.tensor(padded, device=device), out)
    return [[bits % 2 ** bits_in(case.kinds[0]) for bits in row] for case, row in zip(cases, out.tolist(), strict=True)]


def recorded_results():
    """By `name_of`."""
    with numpy.load(RECORD) as record:
        assert record["version"] == 1
        return dict(zip(record["names"].tolist(), record["results"].tolist(), strict=True))
