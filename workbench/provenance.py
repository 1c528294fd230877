"""Carries what a notebook found and used to its results, as outputs that no front end draws."""

import sys
from typing import Any

from pydantic import ConfigDict, TypeAdapter

__all__: list[str] = []

FIGURES, TUNED = "figures", "tuned"

# JSON has no NaN or infinity. As "NaN" and "Infinity" they validate back into floats.
_ENTRIES = TypeAdapter(dict[str, Any], config=ConfigDict(ser_json_inf_nan="strings"))


def mime_of(kind: str) -> str:
    return f"application/vnd.kernel-workbench.{kind}"


def publish(kind: str, name: str, value: object) -> None:
    """Raises ValueError if it is neither JSON data nor dataclasses. Outside IPython it does no more."""
    text = _ENTRIES.dump_json({name: value}).decode()
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.display_pub.publish({mime_of(kind): text})
