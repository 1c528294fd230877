"""Fused modules hand the `Stream` to one another, past `__call__`, wherever nothing is there to see what passes."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeGuard

from torch import Tensor, nn

from workbench._util.torch_private import is_compiled_in_place
from workbench.patches.fallback import is_watched, warn_once
from workbench.patches.fused_swin.obstacles import Check, layers_obstacle
from workbench.patches.fused_swin.stream import Stream
from workbench.patches.swap import Obstacle, is_fused


class Fused(nn.Module):
    """The first base of every fused class. The last is the library's class."""

    fused_layers: ClassVar[Mapping[str, Check]] = {}
    fused_methods: ClassVar[tuple[str, ...]] = ()

    def fusion_obstacle(self) -> Obstacle | None:
        return layers_obstacle(self, self.fused_layers, self.fused_methods) if self.fused_layers else None

    def run_fused(self, stream: Stream) -> Stream:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Any:
        if runs_exact_path(self.fusion_obstacle()):
            return super().forward(x)
        return self.run_fused(Stream(x)).total()


def runs_exact_path(obstacle: Obstacle | None) -> bool:
    """Whether there is an obstacle. If so, it warns once."""
    if obstacle is not None:
        warn_once("Part of a fused Swin runs the exact path", obstacle.reason, obstacle.way_out)
    return obstacle is not None


def can_chain(module: nn.Module) -> TypeGuard[Fused]:
    """Whether `run_fused` can stand in for a call. FSDP, for one, derives a class whose calls must happen."""
    if not isinstance(module, Fused) or not is_fused(type(module)):
        return False
    return not (is_watched(module) or is_compiled_in_place(module)) and module.fusion_obstacle() is None


def run_chain(modules: Iterable[nn.Module], stream: Stream) -> Stream:
    """Runs them in order. Any that cannot take the stream as it is gets the sum, in an ordinary call."""
    for module in modules:
        stream = module.run_fused(stream) if can_chain(module) else Stream(module(stream.total()))
    return stream
