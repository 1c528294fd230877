// Arithmetic, comparisons and conversions, as the PTX ISA defines them; and where it is silent, as an H100 computes them.
// Approximate instructions are exact here.
#pragma once

#include "types.h"

#define JK_PTX(name, ...)        \
  template <typename T, Flags F> \
  JK_PTX_INLINE Bits name(__VA_ARGS__)

namespace jk::emulator::ptx {

template <typename T>
using Wide = std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                                std::conditional_t<std::is_signed_v<T>, s64, u64>>;

template <typename T, typename Value>
JK_PTX_INLINE T saturated(Value value) {
  constexpr __int128 kMax = Storage<T>(~Bits(0) >> (64 - kBitsIn<T> + std::is_signed_v<T>));
  constexpr __int128 kMin = std::is_signed_v<T> ? -kMax - 1 : 0;
  if constexpr (is_integer<Value>) return __int128(value) > kMax ? kMax : __int128(value) < kMin ? kMin : T(value);
  else return value >= double(kMax) ? T(kMax) : value <= double(kMin) ? T(kMin) : T(value);
}

JK_PTX(add, Bits a, Bits b) {
  if constexpr (is_integer<T>) return F & sat ? saturated<T>(s64(T(a)) + T(b)) : T(a + b);
  else return floating<T, F>([](auto x, auto y) { return x + y; }, a, b);
}

JK_PTX(sub, Bits a, Bits b) {
  if constexpr (is_integer<T>) return F & sat ? saturated<T>(s64(T(a)) - T(b)) : T(a - b);
  else return floating<T, F>([](auto x, auto y) { return x - y; }, a, b);
}

JK_PTX(mul, Bits a, Bits b) {
  if constexpr (!is_integer<T>) return floating<T, F>([](auto x, auto y) { return x * y; }, a, b);
  else if constexpr (F & (hi | wide)) return Wide<T>(T(a)) * T(b) >> (F & hi ? kBitsIn<T> : 0);
  else return T(a * b);
}

// Rounds to an odd last bit, which remembers that the sum was inexact. So it can be rounded again with no harm.
inline double sum_to_odd(double a, double b) {
  const double sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
  const Bits bits = bit_cast<Bits>(sum);
  if (!(error > 0 || error < 0) || bits & 1) return sum;
  return bit_cast<double>((error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

JK_PTX(fma, Bits a, Bits b, Bits c) {
  const auto fused = [](auto x, auto y, auto z) {
    if constexpr (std::is_same_v<decltype(x), float>) return __builtin_fmaf(x, y, z);
    else if constexpr (std::is_same_v<T, f64>) return __builtin_fma(x, y, z);
    else return sum_to_odd(x * y, z);
  };
  return floating<T, F>(fused, a, b, c);
}

JK_PTX(mad, Bits a, Bits b, Bits c) {
  if constexpr (!is_integer<T>) return fma<T, F>(a, b, c);
  else return F & wide ? mul<T, F>(a, b) + c : add<T, F>(mul<T, F>(a, b), c);
}

JK_PTX(mul24, Bits a, Bits b) { return T(Wide<T>(T(a << 8) >> 8) * (T(b << 8) >> 8) >> (F & hi ? 16 : 0)); }
JK_PTX(mad24, Bits a, Bits b, Bits c) { return add<T, F>(mul24<T, F>(a, b), c); }
JK_PTX(sad, Bits a, Bits b, Bits c) { return T(c + (T(a) < T(b) ? b - a : a - b)); }

// The caller has dealt with a divisor of zero. The smallest number divided by -1 would trap on x86.
JK_PTX(rem, Bits a, Bits b) { return std::is_signed_v<T> && T(b) == T(-1) ? 0 : T(T(a) % T(b)); }
JK_PTX(div, Bits a, Bits b) {
  if constexpr (is_integer<T>) return std::is_signed_v<T> && T(b) == T(-1) ? T(-a) : T(T(a) / T(b));
  else  // the operands are swapped, since here the dividend's NaN comes first
    return floating<T, F>(
        [](auto y, auto x) { return F & approx && __builtin_fabs(y) > 0x1p126 ? x * (0 / y) : x / y; }, b, a);
}

JK_PTX(neg, Bits a) {
  if constexpr (is_integer<T>) return T(-a);
  else return floating<T, F>([](auto x) { return -x; }, a);
}

JK_PTX(abs, Bits a) {
  if constexpr (is_integer<T>) return T(T(a) < 0 ? -a : a);
  else return floating<T, F>([](auto x) { return decltype(x)(__builtin_fabs(x)); }, a);
}

// -0 is less than +0. One NaN is ignored, unless the instruction has .NaN.
template <typename T, Flags F, bool Larger>
JK_PTX_INLINE Bits extreme(Bits a, Bits b) {
  const auto pick = [](auto x, auto y) {
    if (x != x || y != y) return F & keeps_nan ? x + y : x != x ? y : x;
    return (x == y ? bool(__builtin_signbit(x)) : x < y) == Larger ? y : x;
  };
  if constexpr (is_integer<T>) return (T(a) < T(b)) == Larger ? T(b) : T(a);
  else return floating<T, F>(pick, a, b);
}
JK_PTX(min, Bits a, Bits b) { return extreme<T, F, false>(a, b); }
JK_PTX(max, Bits a, Bits b) { return extreme<T, F, true>(a, b); }
JK_PTX(copysign, Bits a, Bits b) { return (a & kSignBit<T>) | (b & (kSignBit<T> - 1)); }

#define JK_PTX_FUNCTION(name, formula) \
  JK_PTX(name, Bits a) { return floating<T, F>([](auto x) { return decltype(x)(formula); }, a); }
JK_PTX_FUNCTION(rcp, 1 / x)
JK_PTX_FUNCTION(sqrt, __builtin_sqrt(x))
JK_PTX_FUNCTION(rsqrt, 1 / __builtin_sqrt(x))
JK_PTX_FUNCTION(ex2, __builtin_exp2(x))
JK_PTX_FUNCTION(lg2, __builtin_log2(x))
JK_PTX_FUNCTION(sin, __builtin_sin(x))
JK_PTX_FUNCTION(cos, __builtin_cos(x))
JK_PTX_FUNCTION(tanh, __builtin_tanh(x))
#undef JK_PTX_FUNCTION

// a + b + carry, for numbers of several words. With .cc the carry out replaces it. A subtraction's is a borrow.
template <typename T, bool Subtracts>
JK_PTX_INLINE Bits with_carry(Bits a, Bits b, bool carry_in, bool* carry_out) {
  using Word = std::make_unsigned_t<T>;
  const __int128 total = Subtracts ? __int128(Word(a)) - Word(b) - carry_in : __int128(Word(a)) + Word(b) + carry_in;
  if (carry_out) *carry_out = total >> kBitsIn<T> != 0;
  return T(total);
}

// Dot products of four bytes, or of two halves with two of four bytes.
template <typename A, typename B, int Count, Flags F>
JK_PTX_INLINE Bits dot(Bits a, Bits b, Bits sum) {
  constexpr int kWidth = 32 / Count, kFirst = F & hi ? 2 : 0;
  for (int i = 0; i < Count; ++i)
    sum += Bits(A(a << (32 - kWidth * (i + 1))) >> (32 - kWidth)) * Bits(B(b << (24 - 8 * (kFirst + i))) >> 24);
  return sum;
}

// Logic and bit fields.

JK_PTX(and_, Bits a, Bits b) { return T(a & b); }
JK_PTX(or_, Bits a, Bits b) { return T(a | b); }
JK_PTX(xor_, Bits a, Bits b) { return T(a ^ b); }
JK_PTX(not_, Bits a) { return std::is_same_v<T, pred> ? T(!a) : T(~a); }
JK_PTX(cnot, Bits a) { return !T(a); }
JK_PTX(selp, Bits a, Bits b, Bits condition) { return condition ? a : b; }
JK_PTX(shl, Bits a, Bits by) { return u32(by) < kBitsIn<T> ? T(a << u32(by)) : 0; }
JK_PTX(shr, Bits a, Bits by) { return u32(by) < kBitsIn<T> ? T(T(a) >> u32(by)) : T(-(T(a) < 0)); }
JK_PTX(popc, Bits a) { return __builtin_popcountll(T(a)); }
JK_PTX(clz, Bits a) { return T(a) ? __builtin_clzll(T(a)) - (64 - kBitsIn<T>) : kBitsIn<T>; }

JK_PTX(shf, Bits low, Bits high, Bits by) {
  const Bits both = high << 32 | u32(low), shift = F & clamp ? min<u32, 0>(by, 32) : by & 31;
  return u32(F & left ? both << shift >> 32 : both >> shift);
}

JK_PTX(bfind, Bits a) {
  if (!(a = T(a) < 0 ? ~Bits(T(a)) : Bits(T(a)))) return ~0u;
  return F & shiftamt ? __builtin_clzll(a) - (64 - kBitsIn<T>) : 63 - __builtin_clzll(a);
}

JK_PTX(brev, Bits a) {
  Bits reversed = 0;
  for (int bit = 0; bit < kBitsIn<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

JK_PTX_INLINE Bits low_bits(Bits count) { return count < 64 ? (Bits(1) << count) - 1 : ~Bits(0); }

// Of a field's position or length. The ISA allows up to 255; past that, only the 32-bit instructions wrap.
template <typename T>
using FieldOperand = std::conditional_t<sizeof(T) == 8, u32, u8>;

JK_PTX(bfe, Bits a, FieldOperand<T> position, FieldOperand<T> length) {
  const Bits shifted = shr<T, 0>(a, position), mask = low_bits(length);
  const bool negative = std::is_signed_v<T> && length && shifted >> min<u32, 0>(length - 1, 63) & 1;
  return T(negative ? shifted | ~mask : shifted & mask);
}

JK_PTX(bfi, Bits field, Bits into, FieldOperand<T> position, FieldOperand<T> length) {
  const Bits mask = shl<T, 0>(low_bits(length), position);
  return T((into & ~mask) | (shl<T, 0>(field, position) & mask));
}

JK_PTX(bmsk, Bits position, Bits length) {
  return F & clamp ? shl<T, 0>(low_bits(u32(length)), position) : shl<T, 0>(low_bits(length & 31), position & 31);
}

JK_PTX(szext, Bits a, Bits length) { return bfe<T, 0>(a, 0, F & clamp ? min<u32, 0>(length, 32) : length & 31); }

// The position of the `offset`th set bit from `base` on; downwards if it is negative.
JK_PTX(fns, Bits mask, Bits base, Bits offset) {
  if (s32(offset) == 0) return u32(base) < 32 && mask >> u32(base) & 1 ? base : ~0u;
  const int step = s32(offset) > 0 ? 1 : -1;
  for (s32 bit = base, left_to_find = offset; bit >= 0 && bit < 32; bit += step) {
    if (mask >> bit & 1 && (left_to_find -= step) == 0) return bit;
  }
  return ~0u;
}

JK_PTX(lop3, Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return T(result);
}

// A selector's fourth bit spreads the byte's sign over it.
JK_PTX(prmt, Bits low, Bits high, Bits selectors) {
  Bits result = 0;
  for (int i = 0; i < 4; ++i) {
    const s8 byte = (high << 32 | u32(low)) >> 8 * (selectors >> 4 * i & 7);
    result |= Bits(u8(selectors >> 4 * i & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

// Comparisons. `Accepted` is the set of outcomes that make one true.

enum Outcome { less = 1, equal = 2, greater = 4, unordered = 8 };

template <typename T, int Accepted, Flags F>
JK_PTX_INLINE bool compare(Bits a, Bits b) {
  const auto x = value_of<T, F>(a), y = value_of<T, F>(b);
  constexpr int kOrdered = Accepted & ~unordered;
  if constexpr (Accepted & unordered) return !compare<T, ~Accepted & 7, F>(a, b);
  else if constexpr (kOrdered == (less | equal)) return x <= y;
  else if constexpr (kOrdered == (greater | equal)) return x >= y;
  else return (kOrdered & less && x < y) || (kOrdered & equal && x == y) || (kOrdered & greater && x > y);
}

// True is 1.0 in a floating-point result, and all ones in an integer.
template <typename To, typename T, int Accepted, Flags F>
JK_PTX_INLINE Bits set(Bits a, Bits b) {
  if constexpr (is_pair<T>) {
    using Half = std::conditional_t<is_pair<To>, typename T::Element, u16>;
    using Element = typename T::Element;
    return T::of(set<Half, Element, Accepted, F>(T::low(a), T::low(b)),
                 set<Half, Element, Accepted, F>(T::high(a), T::high(b)));
  } else if constexpr (is_integer<To>) {
    return To(-compare<T, Accepted, F>(a, b));
  } else {
    return To::write(compare<T, Accepted, F>(a, b), 0);
  }
}

enum Class { zero = 1, subnormal = 2, normal = 4, infinite = 8, not_a_number = 16 };

template <typename T, int Accepted>
JK_PTX_INLINE bool is_of_class(Bits a) {
  return Accepted & __builtin_fpclassify(not_a_number, infinite, normal, subnormal, zero, T::read(a));
}

// Conversions.

template <Flags F>
JK_PTX_INLINE double rounded_to_integer(double x) {
  return F & rz ? __builtin_trunc(x) : F & rm ? __builtin_floor(x) : F & rp ? __builtin_ceil(x) : __builtin_rint(x);
}

// Conversions from a double keep a NaN's sign and the top of its payload, and two others only move bits.
template <typename To, typename From, Flags F>
Bits converted_nan(Bits a) {
  if constexpr (F & sat) return 0;
  else if constexpr (std::is_same_v<To, tf32>) return a & 0xffffe000;
  else if constexpr (std::is_same_v<From, bf16> && std::is_same_v<To, f32>) return u32(a << 16);
  else if constexpr (!std::is_same_v<From, f64>) return To::write(From::read(F & ftz ? 0x7fffffff : a), F);
  else if constexpr (std::is_same_v<To, f64>) return a | kQuiet;
  else return (a >> 63 ? kSignBit<To> : 0) | ((a | kQuiet) / (f64::kSmallestNormal / To::kSmallestNormal) & To::Format::kNan);
}

template <typename To, typename From, Flags F>
JK_PTX_INLINE Bits cvt(Bits a) {
  constexpr Flags kWithoutFlush = F & ~ftz;  // .ftz concerns only fp32
  constexpr Flags kRead = std::is_same_v<From, f32> ? F : kWithoutFlush,
                  kWrite = std::is_same_v<To, f32> ? F : kWithoutFlush;
  if constexpr (is_pair<From>) {
    using In = typename From::Element;
    using Out = typename To::Element;
    return To::of(cvt<Out, In, F>(From::low(a)), cvt<Out, In, F>(From::high(a)));
  } else if constexpr (is_integer<From> && is_integer<To>) {
    return F & sat ? saturated<To>(From(a)) : To(From(a));
  } else if constexpr (is_integer<To>) {
    const double x = value_of<From, kRead>(a);
    if (x != x) return sizeof(To) == 8 || std::is_same_v<From, f64> ? To(kSignBit<To>) : 0;
    return saturated<To>(rounded_to_integer<F>(x));
  } else {
    const auto x = value_of<From, kRead>(a);
    if constexpr (!is_integer<From>) {
      if (x != x) return converted_nan<To, From, kRead>(a);
    }
    if constexpr (F & integral) return bits_of<To, kWrite>(rounded_to_integer<F>(x));
    else if constexpr (F & (rz | rm | rp) && kBitsIn<To> >= 32 && !std::is_same_v<To, tf32>)
      return bits_of<To, kWrite>(in_rounding_mode<F>([](auto value) { return typename To::Value(value); }, x));
    else return bits_of<To, kWrite>(typename To::Value(x));
  }
}

template <typename To, typename From, Flags F>
JK_PTX_INLINE Bits cvt(Bits high, Bits low) {
  return To::of(cvt<typename To::Element, From, F>(low), cvt<typename To::Element, From, F>(high));
}

}  // namespace jk::emulator::ptx

#undef JK_PTX
