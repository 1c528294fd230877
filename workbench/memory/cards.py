"""The cards of data/cards.json, by the names that people type."""

import json
import re
from functools import cache
from typing import Any

from workbench import shipped
from workbench.errors import InputError
from workbench.memory.sizes import Size, parse_card


@cache
def cards() -> dict[str, Any]:
    return dict(json.loads((shipped.DATA / "cards.json").read_bytes())["cards"])


def card_named(text: str) -> str | None:
    """The key for "rtx4070", "RTX 4070", "4070" or "NVIDIA GeForce RTX 4070". None unless just one card is meant."""
    if text.strip().lower() in cards():
        return text.strip().lower()
    wanted = _essentials(text)
    exact = [key for key, card in cards().items() if wanted == _essentials(key) or text == card["device"]]
    others = [
        key for key, card in cards().items() if wanted in _aliases(key, card) or re.fullmatch(card["matches"], text)
    ]
    return (exact or others)[0] if len(exact or others) == 1 else None


def vram_of(card: Size) -> int:
    """The bytes of a card that is given by its size or by its name."""
    if not isinstance(card, str):
        return parse_card(card)
    if key := card_named(card):
        if "vram_gib" not in cards()[key]:
            raise InputError(f'{key} comes with several sizes of memory. Give its size, as in "16GiB".')
        return int(cards()[key]["vram_gib"] * 2**30)
    if re.fullmatch(r"[\d\s._e+-]*(?:[kmgt]i?)?(?:b|bytes?)?\s*", card, re.IGNORECASE):
        return parse_card(card)
    near = [key for key in cards() if _essentials(key).startswith(_essentials(card)[:4])]
    raise InputError(f'card is {card!r:.60}; give a size such as "12GiB", or one of {", ".join(near or cards())}.')


def _essentials(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|radeon|instinct|rtx|rx|[^a-z0-9]", "", name.lower())


def _aliases(key: str, card: dict[str, Any]) -> tuple[str, str]:
    """With its memory's size, and without."""
    return (bare := _essentials(re.sub(r"-\d+gb$", "", key))), f"{bare}{card.get('vram_gib')}gb"
