"""Routes the calls of a model, and the `device` of a pipeline, to `fit`."""

from collections.abc import Callable, Iterator
from functools import update_wrapper
from typing import Any, NoReturn

import torch
from torch import nn

from workbench._util.torch_private import disable_dynamo
from workbench.errors import InputError
from workbench.memory.fitting.planner import Call
from workbench.patches.fallback import warn_once

_METHODS = ("forward", "encode", "decode", "get_text_features", "get_image_features")


class Entry:
    """Stands in for one method on a module, until `remove`."""

    def __init__(self, module: nn.Module, method: str, run: Callable[[Call], Any]) -> None:
        update_wrapper(self, getattr(module, method), updated=())
        self._module, self._method, self._override = module, method, vars(module).get(method)
        self._run: Callable[[Call], Any] | None = disable_dynamo(run)
        vars(module)[method] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._run and torch.compiler.is_compiling():
            warn_once("A fitted model runs uncompiled", "its weights are swapped as it runs", "Use wb.patch instead.")
        # The class is looked up at each call, since wb.patch may have changed it.
        function = self._override or getattr(type(self._module), self._method).__get__(self._module)
        return self._run(Call(self._method, function, args, kwargs)) if self._run else function(*args, **kwargs)

    def remove(self) -> None:
        """If another library has wrapped it since, it stays in that chain and passes calls on."""
        self._run, attributes = None, vars(self._module)
        if attributes.get(self._method) is self:
            del attributes[self._method]
            attributes.update({self._method: self._override} if self._override else {})

    def __reduce__(self) -> NoReturn:
        raise InputError("a fitted model cannot be copied or pickled. Save its state_dict(), or call undo() first.")


def entry_points(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The methods that pipelines and `generate` call. A VAE's `forward` just calls two of the others."""
    methods = [name for name in _METHODS if callable(getattr(type(model), name, None))]
    is_vae = type(model).__name__.startswith("Autoencoder") and {"encode", "decode"} <= {*methods}
    yield from ((model, name) for name in methods[is_vae:])
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(type(model), "generate"):
        yield model.get_encoder(), "forward"  # type: ignore[operator]


def is_fitted(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get(name), Entry) for module in model.modules() for name in _METHODS)


def pipeline_class_on(cls: type, device: torch.device) -> type:
    """A pipeline makes its latents on the device of its first weight, which may now be the host."""

    def to(*_: Any, **__: Any) -> NoReturn:
        raise InputError("wb.memory.fit places this pipeline's weights. To move or offload them, call undo() first.")

    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "device": property(lambda _: device), "to": to})
