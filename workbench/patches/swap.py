"""How a module is patched: its class is swapped for a subclass of the same name.

The instance gains no state, so its `state_dict`, hooks, copies and pickles need no care. The name stays
because transformers and accelerate find the modules that must not be split by it.
"""

import inspect
import sys
from collections.abc import Set
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from workbench.patches.fingerprint import fingerprint

__all__: list[str] = []


@dataclass(frozen=True)
class Swap:
    """A subclass of a library's module, and the library code that it stands in for."""

    patched: type[nn.Module]
    replaces: tuple[str, ...]  # methods of the stock class, or functions of its file
    known: Set[str]  # the fingerprints of that code which `patched` is tested against

    @property
    def stock(self) -> type[nn.Module]:
        return self.patched.__bases__[0]

    @property
    def library(self) -> str:
        return self.stock.__module__.partition(".")[0]

    @property
    def installed(self) -> str | None:
        """The fingerprint of the replaced code in the installed library."""
        return fingerprint(map(self._original, self.replaces))

    def obstacle(self, module: nn.Module) -> str | None:
        """Why patching `module` might change what it computes, if it might."""
        if type(module) is self.patched:
            return None
        if type(module) is not self.stock:
            return f"a subclass of {self.library}'s {self.stock.__name__}, which may compute something else"
        if self.installed not in self.known:
            release = f"{self.library} {sys.modules[self.library].__version__}"
            return f"its code in {release} is unknown or modified; docs/patching.md lists versions"
        for name in self.replaces:
            if name in vars(module) and not (name == "forward" and _held_forward(module)):
                return f"{name} is overridden on the instance; patch before overriding it"
        return None

    def apply(self, module: nn.Module) -> None:
        _become(module, self.patched)

    def revert(self, module: nn.Module) -> None:
        _become(module, self.stock)

    def _original(self, name: str) -> Any:
        file = sys.modules[self.stock.__module__]
        theirs: Any = getattr(self.stock, name, None) or getattr(file, name, None)
        ours = vars(self.patched).get(name)
        # A wrapper that the library puts on every subclass, as transformers does to checkpoint, is kept.
        shares_wrapper = ours and getattr(theirs, "__code__", None) is ours.__code__
        return inspect.unwrap(theirs) if shares_wrapper else theirs


def _forget_compiled_code() -> None:
    """Older torch does not notice a module's new class, and would go on running what it compiled before."""
    if "torch._dynamo" in sys.modules and torch.__version__ < "2.14":
        torch._dynamo.reset_code_caches()


def _become(module: nn.Module, cls: type[nn.Module]) -> None:
    held = _held_forward(module)
    if type(module) is not cls:
        _forget_compiled_code()
    module.__class__ = cls
    if held:
        setattr(module, held, MethodType(cls.forward, module))


def _held_forward(module: nn.Module) -> str | None:
    """The instance attribute that holds the class's own `forward`, which a new class would not reach.

    An accelerate hook keeps it as `_old_forward`, and leaves it as `forward` when removed.
    """
    name = "_old_forward" if "_old_forward" in vars(module) else "forward"
    return name if vars(module).get(name) == MethodType(type(module).forward, module) else None
