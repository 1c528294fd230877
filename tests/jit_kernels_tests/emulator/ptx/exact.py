"""Floating-point formats in exact arithmetic. A number is a `Fraction`, or a float if it is a zero or not finite."""

import math
from fractions import Fraction
from typing import NamedTuple


class Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True
    unused_bits: int = 0

    @property
    def bias(self):
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def sign(self):
        return 2 ** (self.exponent_bits + self.fraction_bits)

    @property
    def largest(self):
        return self.sign - 1 - (2**self.fraction_bits if self.has_infinity else 1)

    def decode(self, bits, flush=False):
        sign, magnitude = -1 if bits >> self.unused_bits & self.sign else 1, bits >> self.unused_bits & self.sign - 1
        exponent, fraction = divmod(magnitude, 2**self.fraction_bits)
        if magnitude > self.largest:
            return math.nan if fraction or not self.has_infinity else sign * math.inf
        if magnitude == 0 or (flush and exponent == 0):
            return sign * 0.0
        return sign * (fraction + (exponent > 0) * 2**self.fraction_bits) * self._unit(max(exponent, 1) - self.bias)

    def encode(self, number, mode="rn", flush=False, saturate=False):
        if number != number:
            return self.sign - 1 << self.unused_bits
        negative = number < 0 or (number == 0 and math.copysign(1, number) < 0)
        if abs(number) == math.inf or number == 0:
            magnitude = (self.largest + (not saturate)) * (number != 0)
        else:
            size = abs(Fraction(number))
            exponent = size.numerator.bit_length() - size.denominator.bit_length()
            exponent = max(exponent - (size < Fraction(2) ** exponent), 1 - self.bias)
            magnitude = (exponent + self.bias - 1) * 2**self.fraction_bits + abs(
                to_integer(number / self._unit(exponent), mode)
            )
            stays_finite = saturate or mode in ("rz", "rp" if negative else "rm")
            magnitude = min(magnitude, self.largest + (not stays_finite))
            if flush and magnitude == 2**self.fraction_bits:  # judged as if exponents had no lower bound
                magnitude *= abs(to_integer(2 * number / self._unit(1 - self.bias), mode)) >= 2 * magnitude
        return (
            negative * self.sign + (0 if flush and magnitude < 2**self.fraction_bits else magnitude)
        ) << self.unused_bits

    def _unit(self, exponent):
        return Fraction(2) ** (exponent - self.fraction_bits)


FORMATS = {
    "f64": Format(11, 52),
    "f32": Format(8, 23),
    "tf32": Format(8, 10, unused_bits=13),
    "f16": Format(5, 10),
    "bf16": Format(8, 7),
    "e4m3": Format(4, 3, has_infinity=False),
    "e5m2": Format(5, 2),
}


def to_integer(number, mode):
    if mode == "rna":
        return int(math.copysign(1, number)) * math.floor(abs(number) + Fraction(1, 2))
    return {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](number)


def is_special(number):
    return isinstance(number, float)


def sign_of(number):
    return math.copysign(1, number) if is_special(number) else 1.0 if number > 0 else -1.0


def _roughly(number):
    """Enough of it to combine with a zero, an infinity or a NaN."""
    return number if is_special(number) else sign_of(number)


def multiply(a, b):
    return _roughly(a) * _roughly(b) if is_special(a) or is_special(b) else a * b


def add(a, b, mode):
    if any(is_special(x) and x != 0 for x in (a, b)):
        return _roughly(a) + _roughly(b)
    total = Fraction(a) + Fraction(b)
    return total or (sign_of(a) if sign_of(a) == sign_of(b) else -1 if mode == "rm" else 1) * 0.0


def divide(a, b):
    if b == 0:
        return multiply(a, sign_of(b) * math.inf)
    return _roughly(a) / _roughly(b) if is_special(a) or is_special(b) else a / b


def square_root(a):
    """Exact if it can be, and otherwise nearer than any rounding could tell."""
    if a < 0 or is_special(a):
        return math.nan if a < 0 else a
    scaled = a.numerator * 4**1200 // a.denominator
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root**2 != scaled), 2**1201)
