"""The base class of the adaLN, RoPE and activation benchmark cases."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import jit_kernels as jk
from workbench.measure.bench import bench
from workbench.measure.machine import default_device
from workbench.measure.tensors import DTYPES, touched_bytes
from workbench.measure.timings import DEFAULT_ROUNDS, MIN_ROUNDS, Benchmark
from workbench.suites.peers import comfy_kitchen, peers

ULPS = 16
"""The check's tolerance. Eager PyTorch rounds after every step, and must pass too; our kernels' tests are tighter."""


@dataclass(frozen=True)
class Case(ABC):
    """One op at one shape and dtype, with its inputs, its eager version and its byte counts."""

    op: str
    """The function's name, which is the same in comfy-kitchen if that has it."""
    shape: tuple[int, ...]
    """The input's shape, with the tokens first."""
    dtype: str = "bf16"
    variant: str = field(default="", kw_only=True)
    """Names a special layout or dtype of the inputs, and appears in the title."""
    ulps: ClassVar[float | None] = ULPS

    @abstractmethod
    def inputs(self, device: torch.device | str) -> tuple[Tensor, ...]:
        """Returns new random arguments for the op."""

    @abstractmethod
    def eager(self, *inputs: Tensor) -> Any:
        """Computes the op in eager PyTorch, as a model would write it."""

    def fused(self, *inputs: Tensor) -> Any:
        """Computes it with our kernel."""
        return getattr(jk, self.op)(*inputs)

    def eager_bytes(self) -> dict[str, int]:
        """Returns the bytes that each step of `eager` reads and writes on a GPU, for a case that a notebook plots."""
        return {}

    @property
    @abstractmethod
    def streamed(self) -> int:
        """How many of the leading inputs are activations, each with an output of its own size."""

    @property
    def title(self) -> str:
        """The case's name in tables and plots, such as "rms_adaln 6304×3072 bf16"."""
        return ", ".join(filter(None, [f"{self.op} {'×'.join(map(str, self.shape))} {self.dtype}", self.variant]))

    def nbytes(self, backward: bool = False) -> int:
        """Returns the fewest bytes that a call must move: each input and output once.

        A backward reads the inputs and the outputs' gradients, and writes the inputs' gradients.
        """
        inputs = self.trainable("meta")
        gradients = [tensor for tensor in inputs if tensor.requires_grad and backward]
        return touched_bytes([inputs, inputs[: self.streamed], gradients])

    def trainable(self, device: torch.device | str) -> tuple[Tensor, ...]:
        """Returns new inputs that require gradients, except for RoPE's rotation matrices (the only input of 6 axes)."""
        return tuple(tensor.requires_grad_(tensor.ndim != 6) for tensor in self.inputs(device))

    def measure(self, backward: bool = False, *, compiled: bool = True) -> Benchmark:
        """Benchmarks our kernel against eager PyTorch, comfy-kitchen and, if `compiled`, torch.compile."""
        device = default_device()
        candidates = peers(self.eager) if compiled else {"eager": self.eager}
        if not backward:  # comfy-kitchen has no backward
            candidates |= comfy_kitchen(self.op, self.inputs(device))
        return bench(
            candidates | {"jit_kernels": self.fused},
            partial(self.trainable if backward else self.inputs, device),
            reference=self.eager,
            ulps=self.ulps,
            mutates=range(self.streamed) if self.op.endswith("_") else (),
            backward=backward,
            rounds=rounds_on(device),
            nbytes=self.nbytes(backward),
            title=self.title + ", backward" * backward,
        )

    def _randn(self, device: torch.device | str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or DTYPES[self.dtype], device=device)


def rounds_on(device: torch.device) -> int:
    """A CPU runs no kernel of ours, so its times only show that the suite works."""
    return MIN_ROUNDS if device.type == "cpu" else DEFAULT_ROUNDS


def measure_all(cases: Sequence[Case], backward_cases: int) -> Iterator[Benchmark]:
    """Benchmarks every case forward, and the first `backward_cases` backward too. A CPU gets 1/128 of the tokens."""
    if default_device().type == "cpu":
        cases = [replace(case, shape=(case.shape[0] // 128, *case.shape[1:])) for case in cases]
    yield from (case.measure() for case in cases)
    yield from (case.measure(backward=True) for case in cases[:backward_cases])
