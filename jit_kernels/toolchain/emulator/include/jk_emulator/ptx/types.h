// PTX's types and modifiers. An instruction is a function template of both, on the bits of its operands.
#pragma once

#include <fenv.h>

#include <type_traits>

#include "../float_format.h"

#define JK_PTX_INLINE inline __attribute__((always_inline))

namespace jk::emulator::ptx {

// A signed result is sign-extended, so that it fills a register of any width.
using Bits = uint64_t;

using Flags = uint32_t;
enum Flag : Flags {
  rz = 1 << 0, rm = 1 << 1, rp = 1 << 2, rna = 1 << 3,
  integral = 1 << 4,  // .rni, .rzi, .rmi and .rpi
  ftz = 1 << 5, sat = 1 << 6, satfinite = 1 << 7, relu = 1 << 8, keeps_nan = 1 << 9, approx = 1 << 10,
  hi = 1 << 11, wide = 1 << 12, shiftamt = 1 << 13, clamp = 1 << 14, left = 1 << 15,
};

constexpr Rounding rounding_of(Flags flags) {
  if (flags & (rz | rm | rp)) return flags & rz ? Rounding::to_zero : flags & rm ? Rounding::down : Rounding::up;
  return flags & rna ? Rounding::nearest_away : Rounding::nearest_even;
}

using pred = bool;
typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// A floating-point type computes in `Value`. `read` and `write` convert from and to its bits.
struct f64 {
  using Storage = u64;
  using Value = double;
  static constexpr Bits kSmallestNormal = Bits(1) << 52;
  static JK_PTX_INLINE double read(Bits bits) { return bit_cast<double>(bits); }
  static JK_PTX_INLINE Bits write(double value, Flags) { return bit_cast<Bits>(value); }
};

struct f32 {
  using Storage = u32;
  using Value = float;
  using Format = FloatFormat<8, 23>;
  static constexpr Bits kSmallestNormal = 1 << 23;
  static JK_PTX_INLINE float read(Bits bits) { return bit_cast<float>(u32(bits)); }
  static JK_PTX_INLINE Bits write(float value, Flags) { return value == value ? bit_cast<u32>(value) : Format::kNan; }
};

// A double holds their sums and products well enough that rounding it is the only rounding.
template <typename Word, int ExponentBits, int FractionBits, bool HasInfinity = true>
struct SoftFloat {
  using Storage = Word;
  using Value = double;
  using Format = FloatFormat<ExponentBits, FractionBits, HasInfinity>;
  static constexpr int kUnusedBits = 8 * sizeof(Word) - 1 - ExponentBits - FractionBits;
  static constexpr Bits kSmallestNormal = Bits(1) << (FractionBits + kUnusedBits);
  __attribute__((noinline, const)) static double read(Bits bits) { return Format::widen(Word(bits) >> kUnusedBits); }
  __attribute__((noinline, const)) static Bits write(double value, Flags flags) {
    return Format::narrow(value, rounding_of(flags), flags & satfinite) << kUnusedBits;
  }
};

using f16 = SoftFloat<u16, 5, 10>;
using bf16 = SoftFloat<u16, 8, 7>;
using tf32 = SoftFloat<u32, 8, 10>;
using e4m3 = SoftFloat<u8, 4, 3, false>;
using e5m2 = SoftFloat<u8, 5, 2>;

template <typename Half, typename Word>
struct Pair {
  using Element = Half;
  using Storage = Word;
  static constexpr int kShift = 4 * sizeof(Word);
  static JK_PTX_INLINE Bits low(Bits bits) { return typename Half::Storage(bits); }
  static JK_PTX_INLINE Bits high(Bits bits) { return low(bits >> kShift); }
  static JK_PTX_INLINE Bits of(Bits low, Bits high) { return low | high << kShift; }
};

using f16x2 = Pair<f16, u32>;
using bf16x2 = Pair<bf16, u32>;
using e4m3x2 = Pair<e4m3, u16>;
using e5m2x2 = Pair<e5m2, u16>;

template <typename T>
constexpr bool is_integer = std::is_integral_v<T>;
template <typename T>
constexpr bool is_pair = false;
template <typename Half, typename Word>
constexpr bool is_pair<Pair<Half, Word>> = true;

template <typename T, bool = is_integer<T>>
struct StorageOf {
  using Type = T;
};
template <typename T>
struct StorageOf<T, false> {
  using Type = typename T::Storage;
};
template <typename T>
using Storage = typename StorageOf<T>::Type;
template <typename T>
constexpr int kBitsIn = 8 * sizeof(Storage<T>);
template <typename T>
constexpr Bits kSignBit = Bits(1) << (kBitsIn<T> - 1);

template <typename T, Flags F>
JK_PTX_INLINE Bits flushed(Bits bits) {
  return F & ftz && (bits & (kSignBit<T> - 1)) < T::kSmallestNormal ? bits & kSignBit<T> : bits;
}

// The number that an operand holds.
template <typename T, Flags F = 0>
JK_PTX_INLINE auto value_of(Bits bits) {
  if constexpr (is_integer<T>) return T(bits);
  else return T::read(flushed<T, F>(bits));
}

template <typename T, Flags F, typename Value>
JK_PTX_INLINE Bits bits_of(Value value) {
  if (F & sat) value = value > 1 ? 1 : value > 0 ? value : 0;
  if (F & relu && value <= 0) value = 0;
  return flushed<T, F>(T::write(value, F));
}

// A compiler does not know that the rounding mode matters. Through volatile it cannot move the operation.
template <Flags F, typename Operation, typename... Values>
__attribute__((noinline)) auto in_rounding_mode(Operation operation, volatile Values... values) {
  fesetround(F & rz ? FE_TOWARDZERO : F & rm ? FE_DOWNWARD : FE_UPWARD);
  volatile auto result = operation(Values(values)...);
  fesetround(FE_TONEAREST);
  return result;
}

// Narrower types have one NaN for all results. A double keeps an operand's, made quiet: that of b, or else c, or else a.
constexpr Bits kQuiet = Bits(1) << 51, kDefaultNan = 0xfff8000000000000;
inline bool is_nan(Bits bits) { return bits << 1 > Bits(0x7ff) << 53; }
inline Bits propagated_nan(Bits a, Bits b = 0, Bits c = 0) {
  return (is_nan(b) ? b : is_nan(c) ? c : is_nan(a) ? a : kDefaultNan) | kQuiet;
}

// For a result that has become the smallest normal number: whether it would be less, if exponents had no lower bound.
template <typename T, Flags F>
bool is_tiny(double exact) {
  return (T::Format::narrow(2 * exact, rounding_of(F)) & (kSignBit<T> - 1)) < 2 * T::kSmallestNormal;
}

// An instruction on floating-point numbers, or on each half of pairs of them.
template <typename T, Flags F, typename Operation, typename... Operands>
JK_PTX_INLINE Bits floating(Operation operation, Operands... operands) {
  if constexpr (is_pair<T>) {
    using Half = typename T::Element;
    return T::of(floating<Half, F>(operation, T::low(operands)...), floating<Half, F>(operation, T::high(operands)...));
  } else {
    Bits bits;
    if constexpr (F & (rz | rm | rp)) bits = bits_of<T, F>(in_rounding_mode<F>(operation, value_of<T, F>(operands)...));
    else bits = bits_of<T, F>(operation(value_of<T, F>(operands)...));
    if constexpr (std::is_same_v<T, f64>) {
      if (is_nan(bits)) return propagated_nan(operands...);
    } else if constexpr (F & ftz) {
      const Bits sign = bits & kSignBit<T>;
      if (bits - sign == T::kSmallestNormal && is_tiny<T, F>(operation(double(value_of<T, F>(operands))...))) return sign;
    }
    return bits;
  }
}

}  // namespace jk::emulator::ptx
