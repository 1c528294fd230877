"""What all families share: building on import, and falling back on the reference."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import torch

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
