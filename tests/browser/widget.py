"""A notebook's widget in JupyterLab, worked by keyboard and mouse."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from playwright.sync_api import TimeoutError as PlaywrightTimeoutError

PATIENCE_SECONDS = 120

_CONNECTED = """() => {
    const panel = window.jupyterapp?.shell.currentWidget;
    return panel?.context?.isReady && panel.sessionContext?.session?.kernel?.status === "idle";
}"""
_PIXELS = """image => {
    const canvas = Object.assign(document.createElement("canvas"), {
        width: image.naturalWidth, height: image.naturalHeight
    });
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""


@dataclass(frozen=True)
class Control:
    label: str
    move: Callable[[], None]
    move_back: Callable[[], None]


class Widget:
    def __init__(self, page):
        self.page = page
        page.wait_for_function(_CONNECTED, polling=100)
        page.evaluate(Path(__file__).with_name("watch.js").read_text().rstrip().removesuffix(";"))
        assert not self.seen("faults"), self.seen("faults")
        self.cell = page.locator(".jp-CodeCell", has=page.locator("img.widget-image")).last
        self.image = self.cell.locator("img.widget-image")
        self.image.scroll_into_view_if_needed()
        self.image.evaluate("image => image.decode().then(() => seen.follow(image))")
        self.settle()
        page.evaluate("seen.mostWaiting = 0")

    def seen(self, name):
        """`faults`; `delays`, in ms from the last move, one for each picture; or `mostWaiting`, moves unanswered."""
        return self.page.evaluate(f"seen.{name}")

    def picture(self):
        return hashlib.sha256(self.image.evaluate(_PIXELS).encode()).hexdigest()

    def settle(self):
        """Waits until the kernel has answered every move, and all is quiet."""
        self.page.wait_for_function("seen.quiet()", polling=50)

    def show(self, move):
        """Makes a move, and returns the delay of each picture that it brought."""
        before = len(self.seen("delays"))
        move()
        with suppress(PlaywrightTimeoutError):
            self.page.wait_for_function(f"seen.delays.length > {before}", polling=50, timeout=5000)
        self.settle()
        return self.seen("delays")[before:]

    def controls(self):
        """Those that are enabled."""
        boxes = self.cell.locator(".widget-vbox > .widget-box > *").all()
        return [_control(box) for box in boxes if not box.locator("[disabled]").count()]


def _control(box):
    label = " ".join(box.locator("label").all_inner_texts()).strip() or box.locator("button").first.inner_text()
    if (tick := box.locator("input[type=checkbox]")).count():
        return Control(label, tick.click, tick.click)
    if box.locator("button").count():
        other, chosen = (box.locator(f"button{state}").first for state in (":not(.mod-active)", ".mod-active"))
        return Control(label, other.element_handle().click, chosen.element_handle().click)
    if (field := box.locator(".noUi-handle")).count():
        press, keys, at_end = field.press, ("ArrowRight", "ArrowLeft"), "e => e.ariaValueNow === e.ariaValueMax"
    elif (field := box.locator("select")).count():
        press, keys, at_end = partial(_choose, field), ("ArrowDown", "ArrowUp"), "e => e.selectedIndex === e.length - 1"
    else:
        field = box.locator("input[type=number]")
        press, keys, at_end = field.press, ("ArrowUp", "ArrowDown"), "e => e.value === e.max"
    return Control(label, *(partial(press, key) for key in (keys[::-1] if field.evaluate(at_end) else keys)))


def _choose(menu, key):
    """While the menu is closed, JupyterLab takes the arrow keys for itself."""
    menu.click()
    menu.page.keyboard.press(key)
    menu.page.keyboard.press("Enter")
