"""Records what this GPU gives for every instruction of the PTX emulator's tests, which replay it. Needs sm_89 or later.

python -m benchmarks.record_instructions tests/jit_kernels_tests/emulator/ptx/h100.npz
"""

import sys
from datetime import date

import numpy
import torch

from tests.jit_kernels_tests.emulator.ptx.card_cases import CARD_CASES
from tests.jit_kernels_tests.emulator.ptx.cases import CASES
from tests.jit_kernels_tests.emulator.ptx.running import name_of, results_of

if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit(__doc__)
    cases = [*CASES, *CARD_CASES]
    numpy.savez_compressed(
        sys.argv[1],
        version=1,
        provenance=f"recorded on {torch.cuda.get_device_name()}, {date.today()}, CUDA {torch.version.cuda}",
        names=[*map(name_of, cases)],
        results=numpy.array(results_of(cases, "cuda"), dtype=numpy.uint64),
    )
