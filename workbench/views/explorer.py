"""The widget of every notebook: controls above one picture."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.views.canvas import Picture

__all__: list[str] = []


def explorer(draw: Callable[..., Picture], **controls: widgets.ValueWidget) -> widgets.VBox:
    """Calls `draw` with the controls' values. One image is updated in place, so nothing flickers."""
    image = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})

    def redraw(_change: Any = None) -> None:
        image.value = draw(**{name: control.value for name, control in controls.items()}).png

    redraw()  # outside any callback, so that an error fails the notebook
    for control in controls.values():
        control.observe(redraw, "value")
    return widgets.VBox([widgets.Box(list(controls.values()), layout={"flex_flow": "row wrap"}), image])


def slider(label: str, value: int, least: int, most: int) -> widgets.IntSlider:
    return widgets.IntSlider(
        value, least, most, description=label, continuous_update=False, style={"description_width": "7em"}
    )
