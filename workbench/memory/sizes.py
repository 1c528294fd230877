"""Parses and formats byte sizes, such as "1.5GiB"."""

import math
import re
from decimal import Decimal
from numbers import Real

from workbench.errors import InputError

Size = int | float | str

_SIZE_PATTERN = re.compile(
    r"(\d[\d_]*\.?\d*|\.\d+)(?:e(\+?\d{1,2}))?\s*(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE | re.ASCII
)
_MAX_TEXT_LENGTH, _MAX_BYTES = 40, 2**62


def parse_size(given: object, name: str = "budget") -> int:
    """Converts a number, or text such as "1.5GiB", "512 MB" or "8gb", to bytes.

    A GB is 10⁹ bytes, and a GiB or a G is 2³⁰. `name` is the argument that an `InputError` names.
    """
    if isinstance(given, str):
        match = len(given) <= _MAX_TEXT_LENGTH and _SIZE_PATTERN.fullmatch(" ".join(given.split()))
        if match:
            number, exponent, prefix, binary, unit = match.groups("")
            base = 1000 if unit and not binary else 1024
            size = Decimal(number).scaleb(int(exponent or 0)) * base ** " kmgt".index(prefix.lower() or " ")
            if size <= _MAX_BYTES and (prefix or size == int(size)):
                return int(size)
    elif type(given) is not bool and isinstance(given, Real) and not given < 0 and given <= _MAX_BYTES:
        return int(math.floor(given))  # noqa: RUF046 (NumPy's floor gives a float)
    raise InputError(f'{name} is {given!r:.60}; give a number of bytes, or a size such as "512MiB" or "1.5 GB".')


def parse_card(given: object, name: str = "card") -> int:
    """Parses a card's VRAM. It refuses less than a MiB, since a bare "8" is surely not meant as bytes."""
    if (size := parse_size(given, name)) < 2**20:
        raise InputError(f'{name} is {given!r}, which is under a MiB. Give its unit, as in "8GiB".')
    return size


def parse_pixels(size: str) -> tuple[int, int]:
    """The width and height in "1024" or "1344x768"."""
    if not (sides := re.fullmatch(r"\s*(\d{1,5})\s*(?:[x×*]\s*(\d{1,5})\s*)?", size.lower(), re.ASCII)):
        raise InputError(f"size is {size!r:.40}; give pixels, as in 1024 or 1344x768.")
    return int(sides[1]), int(sides[2] or sides[1])


def format_size(size: float, *, at_least: bool = False) -> str:
    """Formats a number of bytes in binary units, to about three significant figures.

    With `at_least` it rounds up, so that the text never stands for less than `size`.
    """
    power = min(4, max(0, int(abs(size)).bit_length() - 1) // 10)
    number = size / 1024**power
    places = 0 if power == 0 or abs(number) >= 100 else 1 if abs(number) >= 10 else 2
    if at_least:
        number = math.ceil(number * 10**places) / 10**places
    return f"{number:.{places}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
