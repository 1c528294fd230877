"""Forms of the arithmetic instructions, each with its meaning after NVIDIA's PTX ISA, on Python's numbers."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from . import exact
from .exact import FORMATS

MODES = ("rn", "rz", "rm", "rp")


class Case(NamedTuple):
    instruction: str
    kinds: tuple[str, ...]
    """Of the result, and then of each operand."""
    expected: Callable[..., int] | None
    """From the operands' bits to the result's. For an approximate instruction, to those of the exact result."""
    assembly: str = ""
    """If it is more than the instruction with its operands in order."""

    @property
    def is_approximate(self):
        return ".approx" in self.instruction or ".full" in self.instruction


def bits_in(kind):
    single = {"pred": 32, "e4m3": 8, "e5m2": 8}.get(kind.removesuffix("x2")) or int(
        kind.removesuffix("x2").lstrip("bsuft")
    )
    return single * (2 if kind.endswith("x2") else 1)


def as_integer(bits, kind):
    width = bits_in(kind)
    return (bits + 2 ** (width - 1)) % 2**width - 2 ** (width - 1) if kind[0] == "s" else bits % 2**width


def clamp(number, kind):
    width = bits_in(kind) - (kind[0] == "s")
    return max(-(2**width) if kind[0] == "s" else 0, min(number, 2**width - 1))


def integer_case(instruction, kinds, function, assembly=""):
    kinds = tuple(kinds.split())
    return Case(instruction, kinds, lambda *bits: int(function(*map(as_integer, bits, kinds[1:]))), assembly)


def halves(function, width=16):
    return lambda *pairs: sum(function(*(pair >> at & 2**width - 1 for pair in pairs)) << at for at in (0, width))


def float_case(instruction, count, function):
    """`function` takes the rounding mode and the numbers."""
    *modifiers, kind = instruction.split(".")
    form, mode = FORMATS[kind.removesuffix("x2")], next((name for name in modifiers if name in MODES), "rn")

    def expected(*bits):
        result = function(mode, *(form.decode(each, "ftz" in modifiers) for each in bits))
        if "sat" in modifiers or ("relu" in modifiers and result == result):
            result = 0.0 if not result > 0 else min(result, 1) if "sat" in modifiers else result
        return form.encode(result, mode, "ftz" in modifiers)

    return Case(instruction, (kind,) * (1 + count), halves(expected) if kind.endswith("x2") else expected)


def conversion(instruction):
    *modifiers, to, source = instruction.split(".")
    mode = next((name.removesuffix("i") for name in modifiers if name.startswith("r") and name != "relu"), "rn")
    single_to, single_source = to.removesuffix("x2"), source.removesuffix("x2")

    def convert(bits):
        number = (
            FORMATS[single_source].decode(bits, "ftz" in modifiers)
            if single_source in FORMATS
            else as_integer(bits, source)
        )
        if to == "tf32" and number != number:  # an H100 only cuts its payload, which can leave an infinity
            return bits & 0xFFFFE000
        if single_to not in FORMATS:
            if number != number:
                return 2 ** (bits_in(to) - 1) if "64" in to + source else 0
            if source not in FORMATS:
                return clamp(number, to) if "sat" in modifiers else as_integer(number, to)
            return clamp(number if abs(number) == math.inf else exact.to_integer(number, mode), to)
        if f"{mode}i" in modifiers and not exact.is_special(number):
            number = exact.to_integer(number, mode) or exact.sign_of(number) * 0.0
        if "sat" in modifiers or ("relu" in modifiers and number == number):
            number = 0.0 if not number > 0 else min(number, 1) if "sat" in modifiers else number
        number = number if exact.is_special(number) else Fraction(number)
        return FORMATS[single_to].encode(number, mode, "ftz" in modifiers, "satfinite" in modifiers)

    if not to.endswith("x2"):
        return Case(instruction, (to, source), convert)
    shift = bits_in(single_to)
    if source.endswith("x2"):
        width = bits_in(single_source)
        return Case(instruction, (to, source), lambda pair: convert(pair >> width) << shift | convert(pair % 2**width))
    return Case(instruction, (to, source, source), lambda high, low: convert(high) << shift | convert(low))


def extreme(pick, keeps_nan):
    def function(_, a, b):
        if a != a or b != b:
            return math.nan if keeps_nan else b if a != a else a
        return pick(a, b, key=lambda x: (x, exact.sign_of(x)))

    return function


def approximately(function):
    def guarded(_, a):
        try:
            return function(float(a))
        except ValueError:
            return -math.inf if a == 0 else math.nan
        except OverflowError:
            return math.inf

    return guarded


def bit(number, index):
    return number >> index & 1


def field_operand(number, width):
    """Past 255 the ISA is silent, and this is what an H100 does."""
    return number % 256 if width == 32 else min(number, 255)


def insert(a, b, position, length, width):
    position, length = (field_operand(each, width) for each in (position, length))
    return b & ~(2**length - 1 << position) | a % 2**length << position


def field(a, position, length, width, signed):
    position, length = (field_operand(each, width) for each in (position, length))
    fill = signed and length and bit(a, min(position + length - 1, width - 1))
    return sum((bit(a, position + i) if i < length and position + i < width else fill) << i for i in range(width))


def parts(word, count, kind):
    return [as_integer(word >> 32 // count * i, f"{kind}{32 // count}") for i in range(count)]


def integer_cases():
    for width, sign in product((16, 32, 64), "us"):
        t, signed = f"{sign}{width}", sign == "s"
        two, three = f"{t} {t} {t}", f"{t} {t} {t} {t}"
        for name, function in {
            "add": operator.add,
            "sub": operator.sub,
            "mul.lo": operator.mul,
            "min": min,
            "max": max,
        }.items():
            yield integer_case(f"{name}.{t}", two, function)
        yield integer_case(f"mul.hi.{t}", two, lambda a, b, width=width: a * b >> width)
        yield integer_case(f"mad.lo.{t}", three, lambda a, b, c: a * b + c)
        yield integer_case(f"mad.hi.{t}", three, lambda a, b, c, width=width: (a * b >> width) + c)
        yield integer_case(f"sad.{t}", three, lambda a, b, c: abs(a - b) + c)
        yield integer_case(f"shr.{t}", f"{t} {t} u32", lambda a, by: a >> min(by, 64))
        odd = f"{{ .reg .b{width} odd; or.b{width} odd, %2, 1; INSTRUCTION %0, %1, odd; }}"
        yield integer_case(f"div.{t}", two, lambda a, b: math.trunc(Fraction(a, b | 1)), odd)
        yield integer_case(f"rem.{t}", two, lambda a, b: a - math.trunc(Fraction(a, b | 1)) * (b | 1), odd)
        if signed:
            yield from (integer_case(f"{name}.{t}", f"{t} {t}", f) for name, f in (("abs", abs), ("neg", operator.neg)))
        if width < 64:
            yield integer_case(f"mul.wide.{t}", f"{sign}{2 * width} {t} {t}", operator.mul)
            yield integer_case(
                f"mad.wide.{t}", f"{sign}{2 * width} {t} {t} {sign}{2 * width}", lambda a, b, c: a * b + c
            )
        if width > 16:
            yield integer_case(f"bfind.{t}", f"u32 {t}", lambda a: max(a, ~a).bit_length() - 1)
            yield integer_case(f"bfe.{t}", f"{t} {t} u32 u32", lambda *given, w=width, s=signed: field(*given, w, s))
    for width in (16, 32, 64):
        t = f"b{width}"
        yield from (
            integer_case(f"{name}.{t}", f"{t} {t} {t}", getattr(operator, f"__{name}__"))
            for name in ("and", "or", "xor")
        )
        yield from (
            integer_case(f"{name}.{t}", f"{t} {t}", f) for name, f in (("not", operator.inv), ("cnot", operator.not_))
        )
        yield integer_case(f"shl.{t}", f"{t} {t} u32", lambda a, by: a << min(by, 64))
        if width > 16:
            yield integer_case(f"popc.{t}", f"u32 {t}", int.bit_count)
            yield integer_case(f"clz.{t}", f"u32 {t}", lambda a, width=width: width - a.bit_length())
            yield integer_case(f"brev.{t}", f"{t} {t}", lambda a, width=width: int(f"{a:0{width}b}"[::-1], 2))
            yield integer_case(f"bfi.{t}", f"{t} {t} {t} u32 u32", lambda *given, w=width: insert(*given, w))


def word_cases():
    words = "b32 b32 b32 b32"
    yield integer_case("add.sat.s32", "s32 s32 s32", lambda a, b: clamp(a + b, "s32"))
    yield integer_case("sub.sat.s32", "s32 s32 s32", lambda a, b: clamp(a - b, "s32"))
    yield integer_case("bfind.shiftamt.u32", "u32 u32", lambda a: 32 - a.bit_length() if a else -1)
    for name, limit in (("wrap", lambda n: n % 32), ("clamp", lambda n: min(n, 32))):
        yield integer_case(f"shf.l.{name}.b32", words, lambda a, b, n, limit=limit: (b << 32 | a) << limit(n) >> 32)
        yield integer_case(f"shf.r.{name}.b32", words, lambda a, b, n, limit=limit: (b << 32 | a) >> limit(n))
        yield integer_case(f"bmsk.{name}.b32", "b32 b32 b32", lambda at, n, limit=limit: 2 ** limit(n) - 1 << limit(at))
        yield integer_case(
            f"szext.{name}.s32", "s32 s32 u32", lambda a, n, limit=limit: field(a, 0, limit(n), 32, True)
        )
    for sign, (half, shift) in product("us", (("lo", 0), ("hi", 16))):

        def times(a, b, sign=sign, shift=shift):
            return as_integer(a, f"{sign}24") * as_integer(b, f"{sign}24") >> shift

        yield integer_case(f"mul24.{half}.{sign}32", "b32 b32 b32", times)
        yield integer_case(f"mad24.{half}.{sign}32", words, lambda a, b, c, times=times: times(a, b) + c)
    for (name, count, first), s, t in product((("dp4a", 4, 0), ("dp2a.lo", 2, 0), ("dp2a.hi", 2, 2)), "us", "us"):

        def dot(a, b, c, count=count, first=first, s=s, t=t):
            return c + sum(map(operator.mul, parts(a, count, s), parts(b, 4, t)[first:]))

        yield integer_case(f"{name}.{s}32.{t}32", words, dot)

    def permute(a, b, selectors):
        picked = [((b << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 255, bit(selectors, 4 * i + 3)) for i in range(4)]
        return sum((255 * bit(byte, 7) if spreads else byte) << 8 * i for i, (byte, spreads) in enumerate(picked))

    yield integer_case("prmt.b32", words, permute)
    yield integer_case(
        "lop3.b32", words, lambda a, b, c: a & ~b ^ c, f"INSTRUCTION %0, %1, %2, %3, {0xF0 & ~0xCC ^ 0xAA};"
    )
    for offset in (-2, 0, 3):

        def nth_set(mask, base, offset=offset):
            found = [i for i in range(base % 32, 32 if offset >= 0 else -1, 1 if offset >= 0 else -1) if bit(mask, i)]
            return [*found, -1, -1, -1][abs(offset) - 1] if offset else base % 32 if bit(mask, base % 32) else -1

        in_range = f"{{ .reg .b32 base; and.b32 base, %2, 31; INSTRUCTION %0, %1, base, {offset}; }}"
        yield integer_case("fns.b32", "b32 b32 b32", nth_set, in_range)
    split = "{ .reg .b32 a<2>, b<2>; mov.b64 {a0, a1}, %1; mov.b64 {b0, b1}, %2; STEPS; mov.b64 %0, {a0, a1}; }"
    for name, function in (("add", operator.add), ("sub", operator.sub)):
        steps = f"{name}.cc.u32 a0, a0, b0; INSTRUCTION a1, a1, b1"
        yield integer_case(f"{name}c.u32", "b64 b64 b64", function, split.replace("STEPS", steps))
    steps = "mov.b32 a1, a0; mad.lo.cc.u32 a0, a1, a1, b0; INSTRUCTION a1, a1, a1, b1"
    yield integer_case("madc.hi.u32", "b64 b64 b64", lambda a, b: (a % 2**32) ** 2 + b, split.replace("STEPS", steps))


def float_cases():
    operations = {
        "add": (2, lambda mode, a, b: exact.add(a, b, mode)),
        "sub": (2, lambda mode, a, b: exact.add(a, -b, mode)),
        "mul": (2, lambda _, a, b: exact.multiply(a, b)),
        "fma": (3, lambda mode, a, b, c: exact.add(exact.multiply(a, b), c, mode)),
        "div": (2, lambda _, a, b: exact.divide(a, b)),
        "rcp": (1, lambda _, a: exact.divide(Fraction(1), a)),
        "sqrt": (1, lambda _, a: exact.square_root(a)),
    }
    for (name, operation), mode, kind in product(operations.items(), MODES, ("f32", "f64")):
        yield float_case(f"{name}.{mode}.{kind}", *operation)
    for name, variant in product(("add", "mul", "fma"), ("ftz.f32", "sat.f32", "f16", "ftz.f16", "sat.f16x2")):
        yield float_case(f"{name}.rn.{variant}", *operations[name])
    for variant in ("bf16", "bf16x2", "relu.f16", "relu.bf16"):
        yield float_case(f"fma.rn.{variant}", *operations["fma"])
    for kind in ("f32", "f64", "f16", "f16x2", "bf16", "bf16x2"):
        yield from (
            float_case(f"{name}.{kind}", 1, f) for name, f in (("neg", lambda _, a: -a), ("abs", lambda _, a: abs(a)))
        )
        for pick, nan in product((min, max), ("",) if kind == "f64" else ("", ".NaN")):
            yield float_case(f"{pick.__name__}{nan}.{kind}", 2, extreme(pick, bool(nan)))
    yield integer_case("copysign.f32", "f32 f32 f32", lambda a, b: a & 2**31 | b % 2**31)
    yield float_case("div.full.f32", *operations["div"])
    yield float_case("rcp.approx.ftz.f32", *operations["rcp"])
    yield float_case("rsqrt.approx.f32", 1, lambda _, a: exact.divide(Fraction(1), exact.square_root(a)))
    for name, function in {"ex2": math.exp2, "lg2": math.log2, "tanh": math.tanh}.items():
        yield float_case(f"{name}.approx.f32", 1, approximately(function))


def comparisons():
    selected = "{ .reg .pred p; INSTRUCTION p, OPERANDS; selp.b32 %0, 1, 0, p; }"
    tests = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    for (name, test), kind in product(tests.items(), ("s16", "u32", "s64")):
        yield integer_case(f"setp.{name}.{kind}", f"u32 {kind} {kind}", test, selected.replace("OPERANDS", "%1, %2"))
    for (name, test), suffix, kind in product(tests.items(), ("", "u"), ("f32", "f16")):

        def holds(*bits, test=test, suffix=suffix, kind=kind):
            a, b = map(FORMATS[kind].decode, bits)
            return int(bool(suffix) if a != a or b != b else test(a, b))

        yield Case(f"setp.{name}{suffix}.{kind}", ("u32", kind, kind), holds, selected.replace("OPERANDS", "%1, %2"))
        if kind == "f16" and name == "lt":
            yield Case(
                f"set.lt{suffix}.f16x2.f16x2", ("f16x2",) * 3, halves(lambda *bits, holds=holds: 0x3C00 * holds(*bits))
            )
            yield Case(
                f"set.lt{suffix}.u32.f16x2",
                ("u32", "f16x2", "f16x2"),
                halves(lambda *bits, holds=holds: 0xFFFF * holds(*bits)),
            )
    classes = {
        "finite": lambda a: a < 0x7F800000,
        "notanumber": lambda a: a > 0x7F800000,
        "subnormal": lambda a: 0 < a < 2**23,
    }
    for name, test in classes.items():
        yield integer_case(
            f"testp.{name}.f32", "u32 f32", lambda a, test=test: test(a % 2**31), selected.replace("OPERANDS", "%1")
        )
    yield integer_case("slct.b32.s32", "b32 b32 b32 s32", lambda a, b, c: a if c >= 0 else b)


def conversions():
    narrowing = ("f32.f64", "f16.f32", "f16.f64", "f32.s32", "f32.u64", "f64.s64", "f16.s32")
    to_integers = ("s32.f32", "u32.f32", "s64.f32", "u16.f32", "s32.f64", "u64.f64", "s32.f16", "f32.f32", "f64.f64")
    names = [f"{mode}.{kinds}" for mode, kinds in product(MODES, narrowing)]
    names += [f"{mode}i.{kinds}" for mode, kinds in product(MODES, to_integers)]
    names += ["f32.f16", "f64.f32", "ftz.f32.f32", "sat.f32.f32", "rn.bf16.f32", "rz.bf16.f32", "rn.relu.f16.f32"]
    names += [
        "rn.f16x2.f32",
        "rn.bf16x2.f32",
        "rna.tf32.f32",
        "s64.s32",
        "u64.u16",
        "s16.u64",
        "sat.s16.s32",
        "sat.u32.s64",
    ]
    for fp8 in ("e4m3x2", "e5m2x2"):  # those of sm_89
        names += [f"rn.satfinite.{fp8}.f32", f"rn.satfinite.{fp8}.f16x2", f"rn.f16x2.{fp8}"]
    return [conversion(f"cvt.{name}") for name in names]


CASES = [*integer_cases(), *word_cases(), *float_cases(), *comparisons(), *conversions()]
