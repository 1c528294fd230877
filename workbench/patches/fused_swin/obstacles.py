"""What stops a module from being fused. Hooks and adapters can come at any time, so this is checked on every call."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from torch import nn

from jit_kernels.internal import window_attention_limits as limits
from workbench._util.torch_private import submodule_or_none
from workbench.patches.fallback import REMOVE_HOOK, has_global_hook, has_hook
from workbench.patches.swap import Obstacle
from workbench.patches.windows import Axes

Check = Callable[[Any], Obstacle | None]
"""Is given a layer that the fused code skips, or calls on other input. The obstacle's reason lacks its subject."""

_HOOKED = Obstacle("has a hook, which would be skipped or see another layout", REMOVE_HOOK)
_REPLACED = Obstacle("is not the layer that the fused code knows", "Restore the library's layer, and patch again.")
_GLOBAL_HOOK = Obstacle("a global module hook would miss the layers that are fused away", "Remove the hook.")
_ATTENTION_DROPOUT = Obstacle("drops attention weights in training", "Set the attention dropout to 0, or call eval().")


def layers_obstacle(module: nn.Module, checks: Mapping[str, Check], methods: tuple[str, ...]) -> Obstacle | None:
    """`checks` are by the layers' paths. `methods` are the paths of those that the fused code never calls."""
    if has_global_hook():
        return _GLOBAL_HOOK
    for path, check in checks.items():
        layer = submodule_or_none(module, path)
        if obstacle := _REPLACED if layer is None else _HOOKED if has_hook(layer) else check(layer):
            return Obstacle(f"a {type(module).__name__}'s {path} {obstacle.reason}", obstacle.way_out)
    for path in methods:
        owner, _, name = path.rpartition(".")
        if name in (submodule_or_none(module, owner) if owner else module).__dict__:
            reason = f"a {type(module).__name__}'s {path} is overridden on the instance"
            return Obstacle(reason, "Delete the override.")
    return None


def size_obstacle(window: Axes, head_dim: int) -> Obstacle | None:
    if (tokens := prod(window)) > limits.MAX_TOKENS:
        return Obstacle(f"a window has {tokens} tokens", f"Use windows of at most {limits.MAX_TOKENS}.")
    if head_dim > limits.MAX_HEAD_DIM:
        return Obstacle(f"a head has {head_dim} channels", f"Use heads of at most {limits.MAX_HEAD_DIM}.")
    return None


def one_of(*classes: type) -> Check:
    return lambda layer: None if type(layer) in classes else _REPLACED


def attention_of(*classes: type) -> Check:
    """For an attention layer that has its dropout's probability as a number."""

    def check(layer: Any) -> Obstacle | None:
        if type(layer) not in classes:
            return _REPLACED
        return _ATTENTION_DROPOUT if layer.training and layer.attention_dropout > 0 else None

    return check


def attention_dropout(layer: nn.Module) -> Obstacle | None:
    return dropout(layer) or (_ATTENTION_DROPOUT if dropout_probability(layer) > 0 else None)


def dropout_probability(layer: nn.Module) -> float:
    return layer.p if isinstance(layer, nn.Dropout) and layer.training else 0.0


dropout = one_of(nn.Dropout, nn.Identity)


def layer_norm(layer: nn.Module) -> Obstacle | None:
    return None if type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1 else _REPLACED


def linear(layer: nn.Module) -> Obstacle | None:
    """A layer that takes each token alone, so that it can be called on the map in place of the windows.

    Parametrised and quantised layers derive from Linear.
    """
    if type(layer) is nn.Linear:
        return None
    if not isinstance(layer, nn.Linear) and not type(layer).__module__.startswith("peft.tuners.lora"):
        return _REPLACED
    return _HOOKED if any(has_hook(part) for part in layer.modules()) else None
