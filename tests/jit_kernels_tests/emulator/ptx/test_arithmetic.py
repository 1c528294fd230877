import math
import re

import pytest
import torch

import workbench as wb
from jit_kernels.toolchain.emulator.ptx.instructions import TRANSLATORS

from .card_cases import CARD_CASES
from .cases import CASES, bits_in
from .exact import FORMATS
from .running import kernel_source, name_of, operands_of, recorded_results, results_of

pytestmark = pytest.mark.slow
ALL_CASES = [*CASES, *CARD_CASES]


def agree(case, found, expected):
    """Any NaN stands for any other, and an approximate instruction may err as far as the ISA allows."""
    kind = case.kinds[0]
    if found == expected or (single := kind.removesuffix("x2")) not in FORMATS:
        return found == expected
    width, tolerance = bits_in(single), 2**-9.9 if single == "f16" else 2**-10 if "tanh" in case.instruction else 2**-21
    for shift in range(0, bits_in(kind), width):
        ours, theirs = ((bits >> shift) % 2**width for bits in (found, expected))
        a, b = (float(FORMATS[single].decode(bits)) for bits in (ours, theirs))
        is_close = case.is_approximate and math.isclose(a, b, rel_tol=tolerance, abs_tol=2**-22)
        if not (ours == theirs or (math.isnan(a) and math.isnan(b)) or is_close):
            return False
    return True


def differences(case, found, expected, same):
    return [
        f"{name_of(case)}: {[*map(hex, row)]} gave {ours:#x}, not {theirs:#x}"
        for row, ours, theirs in zip(operands_of(case), found, expected, strict=True)
        if not same(case, ours, theirs)
    ][:1]


def test_each_instruction_gives_the_bits_that_the_isa_defines(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs the fp8 conversions of sm_89")
    wrong = []
    for case, found in zip(CASES, results_of(ALL_CASES, device), strict=False):
        expected = [case.expected(*row) % 2 ** bits_in(case.kinds[0]) for row in operands_of(case)]
        wrong += differences(case, found, expected, agree)
    assert wrong == []


@pytest.mark.usefixtures("ptx")
def test_each_instruction_gives_the_bits_recorded_on_an_h100_even_those_of_a_nan():
    def same(case, ours, theirs):
        return ours == theirs or (case.is_approximate and agree(case, ours, theirs))

    recorded, wrong = recorded_results(), []
    for case, found in zip(ALL_CASES, results_of(ALL_CASES, "cpu"), strict=True):
        wrong += differences(case, found, recorded[name_of(case)], same)
    assert wrong == []


def test_the_record_has_every_opcode_that_computes_something():
    control = {"bra", "brx", "call", "ret", "exit", "trap", "brkpt", "jk_expect", "barrier", "nanosleep"}
    hints = {"fence", "membar", "prefetch", "prefetchu", "createpolicy"}
    in_test_together = {"wmma", "mbarrier"}
    recorded = set(re.findall(r"\b[a-z]\w+", " ".join(recorded_results())))
    assert TRANSLATORS.keys() - recorded == control | hints | in_test_together


def test_ptxas_accepts_every_one_of_those_forms(cuda_compiler, write):
    assert [row.kernel for row in wb.resources(write("cases.cu", kernel_source(ALL_CASES)), "sm_90").rows] == ["run"]
