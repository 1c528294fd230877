"""What all families share: building on import, falling back, and when to go through torch's dispatcher."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from jit_kernels import backends
from jit_kernels.errors import BackendError, FallbackWarning
from jit_kernels.toolchain.interface import Recipe, Toolchain
from jit_kernels.toolchain.launcher import Module
from jit_kernels.toolchain.signature import kind_of
from jit_kernels.toolchain.sources import snapshot

__all__: list[str] = []

_warned: set[str] = set()


class Family:
    """The kernels of `families/<name>/kernel.cu`, in the listed instances."""

    def __init__(self, name: str, instances: Iterable[str]) -> None:
        self.name = name
        self.kernels = Module(
            Recipe(snapshot(Path(__file__).with_name(name) / "kernel.cu"), tuple(instances))
        )
        if backends.chosen() == backends.AUTO:
            _ = self._on_gpu

    def toolchain(self, choice: str, device: torch.device) -> Toolchain | None:
        """The back end for tensors on `device`, or None for the reference."""
        kind = kind_of(device)
        if choice == backends.AUTO:
            if kind != "cpu" and (toolchain := self._on_gpu) and toolchain.device_type == kind:
                return toolchain
        elif choice != backends.REFERENCE:
            toolchain = backends.toolchain(choice)
            if toolchain.device_type != kind:
                raise BackendError(
                    f'jk.use("{toolchain.name}") runs on {toolchain.device_type} tensors, but these are on '
                    f'{device}. Move them with .to("{toolchain.device_type}"), or choose another back end.'
                )
            return toolchain
        backends.note(backends.REFERENCE)
        return None

    @cached_property
    def _on_gpu(self) -> Toolchain | None:
        if (name := backends.gpu_at_hand()) is None:
            return None
        try:
            toolchain = backends.toolchain(name)
            self.kernels._library(toolchain)
        except BackendError as error:
            if str(error) not in _warned:  # a missing compiler is one piece of news, however many families
                _warned.add(str(error))
                message = f"jit_kernels runs its slower PyTorch reference on this GPU, because {error}"
                warnings.warn(message, FallbackWarning, stacklevel=2)
            return None
        return toolchain


def unwatched(*tensors: Tensor) -> bool:
    """Whether an op may skip the dispatcher: no gradient, mode, subclass, tracer or profiler would notice."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_meta or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
        if tensor.is_conj() or tensor.is_neg():  # the dispatcher resolves these
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or _transforming()
    )


def needs_plain_torch(op: str, choice: str) -> bool:
    """Whether torch.func or forward-mode AD is at work. Under them a custom op would lose its derivative."""
    if torch.compiler.is_compiling() or not _transforming():
        return False
    if choice not in (backends.AUTO, backends.REFERENCE):
        raise BackendError(
            f'{op}: torch.func and forward-mode AD need the reference, not jk.use("{choice}").'
        )
    backends.note(backends.REFERENCE)
    return True


def _transforming() -> bool:
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
