"""When a patched module must run slower code than its own, and the warning that says so."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from jit_kernels import FallbackWarning
from workbench._util.torch_private import global_module_hooks, has_any_hooks
from workbench.patches.swap import Obstacle, warned

REMOVE_HOOK = "Remove the hook. If it is from sequential or leaf-level offloading, offload by model or by block."


def falls_back(module: nn.Module, obstacle: Obstacle | None) -> bool:
    """Whether there is an obstacle. If so, it warns: once for all the modules of a class that meet the same one."""
    if obstacle is None:
        return False
    warn_once(f"A patched {type(module).__name__} runs diffusers' own code", obstacle.reason, obstacle.way_out)
    return True


@torch.compiler.assume_constant_result  # torch.compile calls it while tracing, where a warning would break the graph
def warn_once(what_runs: str, reason: str, way_out: str) -> None:
    if (message := f"{what_runs}, because {reason}. {way_out}") not in warned:
        warnings.warn(message, FallbackWarning, stacklevel=3)
        warned.add(message)  # afterwards, so that a warning that is set to raise does so every time


def has_hook(layer: nn.Module) -> bool:
    """Whether calling it runs more than its class's `forward`. accelerate and diffusers hook by wrapping that."""
    if has_any_hooks(layer):
        return True
    # A removed hook leaves the class's own method on the instance.
    return "forward" in layer.__dict__ and getattr(layer.forward, "__func__", None) is not type(layer).forward


def has_global_hook() -> bool:
    """Those of our own profiler do not count. They only name the ops, and it must see the code that really runs."""
    return any(not getattr(hook, "__module__", "").startswith("workbench.") for hook in global_module_hooks())


def is_watched(layer: nn.Module) -> bool:
    """Whether a hook, its own or a global one, would miss a call that is skipped."""
    return has_hook(layer) or has_global_hook()


def is_plain_linear(layer: Any) -> bool:
    """Whether its weight and bias tell all that it does."""
    return type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, Tensor)
