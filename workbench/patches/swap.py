"""How a module is patched: its class is swapped for a subclass of the same name.

The instance gains no state, but for a VAE's budget, which is a plain number. So its `state_dict`, hooks, copies
and pickles need no special handling. The name stays because transformers and accelerate look up `_no_split_modules` by
class name.
"""

import inspect
import sys
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench._util.torch_private import forget_compiled_code
from workbench.patches.fingerprint import fingerprint

warned: set[str] = set()
"""The fallback warnings since the last patch. Python's own record is wiped by any library's `catch_warnings`."""

TESTED_VERSIONS = {
    "diffusers": "0.39 to 0.44",
    "timm": "1.0.20 to 1.0.32",
    "torchvision": "0.26 to 0.29",
    "transformers": "5.9 to 5.27",
}
FUSED_PACKAGE = "workbench.patches.fused_swin"
BUDGET_ATTRIBUTE = "_workbench_budget"  # pickled models hold this name


class Obstacle(NamedTuple):
    """Why a patched module must run the library's code, as a clause; and what the user can do, as a sentence."""

    reason: str
    way_out: str


@dataclass(frozen=True)
class Swap:
    """A subclass of a library's module, and the library code that it reimplements."""

    patched: type[nn.Module]
    replaces: tuple[str, ...]
    """Names of the reimplemented code: methods of the stock class, functions in its file, or "module:function"."""
    known: Set[str] | None
    """The fingerprints of the versions of that code which `patched` was tested against. None for torch's own layers."""
    unsupported: Callable[[Any], Obstacle | None] | None = None
    """Given a module, returns why `patched` cannot stand in for it, or None if it can."""
    parent: type[nn.Module] | None = None
    """For a class that many models share: patch only children of this class, and find `replaces` in its file."""
    minor: bool = False
    """Whether it is a small layer of many models, so that finding it does not mean that we know the model."""
    where: Callable[[Sequence[nn.Module]], bool] | None = None
    """For a layer of many models: given a module, its parent and so on up to the model, whether to patch the module."""
    takes_budget: bool = False
    """Whether `patched` keeps to the bytes in its `BUDGET_ATTRIBUTE`."""
    note: str | None = None
    """For the result of `patch`, if it is applied."""
    versions: str | None = None
    """Those that `known` comes from, if they are fewer than the library's `TESTED_VERSIONS`."""

    @cached_property
    def stock(self) -> type[nn.Module]:
        return stock_class(self.patched)

    @property
    def library(self) -> str:
        return self.stock.__module__.partition(".")[0]

    @property
    def tested_versions(self) -> str:
        return self.versions or TESTED_VERSIONS[self.library]

    @property
    def installed(self) -> str | None:
        """The fingerprint of the replaced code in the installed library."""
        return fingerprint(map(self._stock_function, self.replaces))

    def matches(self, lineage: Sequence[nn.Module]) -> bool:
        """Whether it is meant for `lineage[0]`, an instance of `stock` that is followed by its ancestors."""
        if self.parent:
            return len(lineage) > 1 and isinstance(lineage[1], self.parent)
        return self.where is None or self.where(lineage)

    def skip_reason(self, module: nn.Module) -> str | None:
        """Why patching `module` might change what it computes, or None if it is safe."""
        if stock_class(type(module)) is not self.stock:
            return f"a subclass of {self.library}'s {self.stock.__name__}, which may compute something else"
        if isinstance(module, self.patched):
            return self._unsupported_reason(module)
        if self.known is not None and self.installed not in self.known:
            release = f"{self.library} {sys.modules[self.library].__version__}"
            return f"its code in {release} is unknown or modified; it was tested with {self.tested_versions}"
        for name in self.replaces:
            if name in vars(module) and not (name == "forward" and _saved_forwards(module)):
                return f"{name} is overridden on the instance; patch before overriding it"
        return self._unsupported_reason(module)

    def apply(self, module: nn.Module, budget: int | None = None) -> None:
        set_class(module, self.patched)
        if self.takes_budget and budget is not None:
            vars(module)[BUDGET_ATTRIBUTE] = budget
        warned.clear()

    def _unsupported_reason(self, module: nn.Module) -> str | None:
        obstacle = self.unsupported(module) if self.unsupported else None
        return obstacle.reason if obstacle else None

    def _stock_function(self, name: str) -> Any:
        module, _, path = name.rpartition(":")
        function: Any = sys.modules.get(module or (self.parent or self.stock).__module__)
        for part in path.split("."):
            function = getattr(function, part, None)
        function = getattr(self.stock, name, function)
        override = vars(self.patched).get(name)
        # A wrapper that the library puts on every subclass, as transformers does to checkpoint, is kept.
        shares_wrapper = override and getattr(function, "__code__", None) is override.__code__
        return inspect.unwrap(function) if shares_wrapper else function


def is_patched(cls: type) -> bool:
    return cls.__module__.startswith("workbench.patches.")


def is_fused(cls: type) -> bool:
    return cls.__module__.startswith(FUSED_PACKAGE)


def stock_class(cls: type[nn.Module]) -> type[nn.Module]:
    """The class that `cls` patches, or `cls` itself if it is none of ours."""
    return next(base for base in cls.__mro__ if not is_patched(base))


def unfuse(model: nn.Module) -> None:
    """Takes each fused module back to the exact patch that it derives from, or else to its library's class."""
    for module in model.modules():
        if is_fused(type(module)):
            set_class(module, next(base for base in type(module).__mro__ if not is_fused(base)))


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    saved = _saved_forwards(module)
    if type(module) is not cls and torch.__version__ < "2.14":  # before that, compiled code misses the change
        forget_compiled_code()
    module.__class__ = cls
    vars(module).pop(BUDGET_ATTRIBUTE, None)
    for holder, name in saved:
        setattr(holder, name, MethodType(cls.forward, module))


def _saved_forwards(module: nn.Module) -> list[tuple[object, str]]:
    """The (object, attribute) pairs that hold the class's `forward` as a bound method, which a class swap would miss.

    An accelerate hook saves it on the module, and a diffusers hook in a registry. When removed, both leave it as
    the instance's `forward`.
    """
    hooks = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])
    bound = MethodType(type(module).forward, module)
    names = ("forward", "_old_forward", "original_forward")
    return [(holder, name) for holder in (module, *hooks) for name in names if vars(holder).get(name) == bound]
