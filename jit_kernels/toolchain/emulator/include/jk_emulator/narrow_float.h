// The 16-bit floats, in software: not every host compiler has them.
#pragma once

#include "../cuda_runtime.h"

namespace jk::emulator {

template <int ExponentBits>
struct Format {
  static constexpr int kFractionBits = 15 - ExponentBits, kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr uint16_t kInfinity = ((1 << ExponentBits) - 1) << kFractionBits;

  static float widen(uint16_t bits) {
    const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << (23 - kFractionBits);
    if ((bits & 0x7fff) >= kInfinity) return __uint_as_float(sign | rest | 0x7f800000);
    // Multiplying by 2^(127 - bias) moves the exponent, and normalises a subnormal.
    return __uint_as_float(sign | rest) * __uint_as_float((254 - kBias) << 23);
  }

  // To nearest, ties to even.
  static uint16_t narrow(double value) {
    if (value != value) return 0x7fff;
    const uint64_t wide = same_bits<uint64_t>(value);
    const uint16_t sign = wide >> 48 & 0x8000;
    const int exponent = max(int(wide >> 52 & 0x7ff) - 1023, 1 - kBias);
    if (exponent > kBias) return sign | kInfinity;
    // In units in the last place. Rounding up to the next power of two carries into the exponent.
    const double units = fabs(value) * same_bits<double>(uint64_t(1023 + kFractionBits - exponent) << 52);
    return sign | (((exponent + kBias - 1) << kFractionBits) + int(units + 0x1p52 - 0x1p52));
  }
};

}  // namespace jk::emulator

#define JK_NARROW_OPERATOR(Type, op, function)                          \
  inline Type operator op(Type a, Type b) { return float(a) op float(b); } \
  inline Type& operator op##=(Type& a, Type b) { return a = a op b; }   \
  inline Type function(Type a, Type b) { return a op b; }               \
  inline Type##2 operator op(Type##2 a, Type##2 b) { return {a.x op b.x, a.y op b.y}; } \
  inline Type##2 function##2(Type##2 a, Type##2 b) { return a op b; }

// `name` is how CUDA's conversion functions spell the type.
#define JK_NARROW_FLOAT(Type, name, exponent_bits)                                          \
  struct Type {                                                                             \
    uint16_t bits;                                                                          \
    Type() = default;                                                                       \
    Type(double value) : bits(jk::emulator::Format<exponent_bits>::narrow(value)) {}        \
    operator float() const { return jk::emulator::Format<exponent_bits>::widen(bits); }     \
  };                                                                                        \
  struct alignas(4) Type##2 { Type x, y; };                                                 \
  JK_NARROW_OPERATOR(Type, +, __hadd)                                                       \
  JK_NARROW_OPERATOR(Type, -, __hsub)                                                       \
  JK_NARROW_OPERATOR(Type, *, __hmul)                                                       \
  JK_NARROW_OPERATOR(Type, /, __hdiv)                                                       \
  inline Type operator-(Type a) { return -float(a); }                                       \
  inline Type __hfma(Type a, Type b, Type c) { return double(a) * double(b) + double(c); }  \
  inline Type##2 __hfma2(Type##2 a, Type##2 b, Type##2 c) {                                 \
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};                                  \
  }                                                                                         \
  inline Type __hmax(Type a, Type b) { return fmaxf(a, b); }                                \
  inline Type __hmin(Type a, Type b) { return fminf(a, b); }                                \
  inline Type __float2##name(float value) { return value; }                                 \
  inline Type __float2##name##_rn(float value) { return value; }                            \
  inline Type##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                 \
  inline Type##2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }            \
  inline float __##name##2float(Type value) { return value; }                               \
  inline float2 __##name##22float2(Type##2 pair) { return {pair.x, pair.y}; }               \
  inline uint16_t __##name##_as_ushort(Type value) { return value.bits; }                   \
  inline Type __ushort_as_##name(uint16_t bits) { return jk::emulator::same_bits<Type>(bits); }
