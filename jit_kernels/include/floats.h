// Numbers are stored in 16 or 32 bits, and computed on in 32.
#pragma once

#include "portable.h"

#ifndef __METAL_VERSION__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace jk {

#ifdef __METAL_VERSION__
using float16 = half;
using bfloat16 = bfloat;
#else
using float16 = __half;
using bfloat16 = __nv_bfloat16;
#endif

template <int Count>
struct Floats {
  float at[Count];
};

// `Count` numbers in registers, packed as they are in memory.
template <typename Scalar, int Count>
struct Words {
  uint32_t at[Count * sizeof(Scalar) / 4];
};

// `widen` takes one number out of a word, and `narrow` makes a word, rounding to nearest.
template <typename Scalar>
struct Codec;

template <>
struct Codec<float> {
  static JK_INLINE float widen(uint32_t word, int) { return same_bits<float>(word); }
  static JK_INLINE uint32_t narrow(float only, float) { return same_bits<uint32_t>(only); }
};

template <>
struct Codec<float16> {
  static JK_INLINE float widen(uint32_t word, int place) {
    return float(same_bits<float16>(uint16_t(word >> 16 * place)));
  }
  static JK_INLINE uint32_t narrow(float low, float high) {
#ifdef __METAL_VERSION__
    return same_bits<uint16_t>(half(low)) | uint32_t(same_bits<uint16_t>(half(high))) << 16;
#else
    return same_bits<uint32_t>(__floats2half2_rn(low, high));
#endif
  }
};

template <>
struct Codec<bfloat16> {
  static JK_INLINE float widen(uint32_t word, int place) {
    return same_bits<float>(place ? word & 0xffff0000u : word << 16);
  }
  static JK_INLINE uint32_t narrow(float low, float high) {
#ifdef __METAL_VERSION__
    return same_bits<uint16_t>(bfloat(low)) | uint32_t(same_bits<uint16_t>(bfloat(high))) << 16;
#else
    return same_bits<uint32_t>(__float22bfloat162_rn(make_float2(low, high)));
#endif
  }
};

template <typename Scalar, int Count>
JK_INLINE Floats<Count> widen(Words<Scalar, Count> words) {
  constexpr int kEach = 4 / sizeof(Scalar);
  Floats<Count> numbers;
#pragma unroll
  for (int i = 0; i < Count; ++i) numbers.at[i] = Codec<Scalar>::widen(words.at[i / kEach], i % kEach);
  return numbers;
}

template <typename Scalar, int Count>
JK_INLINE Words<Scalar, Count> narrow(Floats<Count> numbers) {
  constexpr int kEach = 4 / sizeof(Scalar);
  Words<Scalar, Count> words;
#pragma unroll
  for (int i = 0; i < Count; i += kEach) {
    words.at[i / kEach] = Codec<Scalar>::narrow(numbers.at[i], numbers.at[i + kEach - 1]);
  }
  return words;
}

// Reads 8 bytes, or any multiple of 16, from an address that is aligned likewise.
template <int Count, typename Scalar>
JK_INLINE Words<Scalar, Count> load(Global<const Scalar> from) {
  constexpr int kWords = Count * sizeof(Scalar) / 4;
  Words<Scalar, Count> words;
  if (kWords == 2) {
    const uint2 two = *reinterpret_cast<Global<const uint2>>(from);
    words.at[0] = two.x, words.at[1] = two.y;
  }
#pragma unroll
  for (int i = 0; i + 4 <= kWords; i += 4) {
    const uint4 four = reinterpret_cast<Global<const uint4>>(from)[i / 4];
    words.at[i] = four.x, words.at[i + 1] = four.y, words.at[i + 2] = four.z, words.at[i + 3] = four.w;
  }
  return words;
}

// Writes a multiple of 16 bytes.
template <typename Scalar, int Count>
JK_INLINE void store(Global<Scalar> to, Words<Scalar, Count> words) {
  constexpr int kWords = Count * sizeof(Scalar) / 4;
  static_assert(kWords % 4 == 0, "stores are 16 bytes wide");
#pragma unroll
  for (int i = 0; i < kWords; i += 4) {
    reinterpret_cast<Global<uint4>>(to)[i / 4] = uint4{words.at[i], words.at[i + 1], words.at[i + 2], words.at[i + 3]};
  }
}

// A type that is known only at launch. All threads take the same branch, which costs next to nothing, while
// a template for each mix of operands would multiply the time of a build.
enum class Dtype : uint32_t { kFloat32, kFloat16, kBFloat16 };

template <int Count>
JK_INLINE Floats<Count> load(Global<const void> from, int64_t at, Dtype dtype) {
  if (dtype == Dtype::kBFloat16) return widen(load<Count>(static_cast<Global<const bfloat16>>(from) + at));
  if (dtype == Dtype::kFloat16) return widen(load<Count>(static_cast<Global<const float16>>(from) + at));
  return widen(load<Count>(static_cast<Global<const float>>(from) + at));
}

// Two runs of `Count`, end to end. Two calls of `load` would each wait for memory in turn.
template <int Count, typename Scalar>
JK_INLINE Floats<2 * Count> load_both(Global<const Scalar> from, int64_t first, int64_t second) {
  const Words<Scalar, Count> one = load<Count>(from + first), other = load<Count>(from + second);
  const Floats<Count> low = widen(one), high = widen(other);
  Floats<2 * Count> both;
#pragma unroll
  for (int i = 0; i < Count; ++i) both.at[i] = low.at[i], both.at[Count + i] = high.at[i];
  return both;
}

template <int Count>
JK_INLINE Floats<2 * Count> load_both(Global<const void> from, int64_t first, int64_t second, Dtype dtype) {
  if (dtype == Dtype::kBFloat16) return load_both<Count>(static_cast<Global<const bfloat16>>(from), first, second);
  if (dtype == Dtype::kFloat16) return load_both<Count>(static_cast<Global<const float16>>(from), first, second);
  return load_both<Count>(static_cast<Global<const float>>(from), first, second);
}

template <int Count>
JK_INLINE void store(Global<void> to, int64_t at, Dtype dtype, Floats<Count> numbers) {
  if (dtype == Dtype::kBFloat16) store(static_cast<Global<bfloat16>>(to) + at, narrow<bfloat16>(numbers));
  else if (dtype == Dtype::kFloat16) store(static_cast<Global<float16>>(to) + at, narrow<float16>(numbers));
  else store(static_cast<Global<float>>(to) + at, narrow<float>(numbers));
}

// One number at a time, for tensors of any alignment and strides.

JK_INLINE float widen_one(uint16_t bits, Dtype dtype) {
  return dtype == Dtype::kFloat16 ? Codec<float16>::widen(bits, 0) : Codec<bfloat16>::widen(bits, 0);
}

JK_INLINE uint16_t narrow_one(float number, Dtype dtype) {
  return uint16_t(dtype == Dtype::kFloat16 ? Codec<float16>::narrow(number, 0) : Codec<bfloat16>::narrow(number, 0));
}

JK_INLINE float rounded(float number, Dtype dtype) {
  return dtype == Dtype::kFloat32 ? number : widen_one(narrow_one(number, dtype), dtype);
}

JK_INLINE float load_one(Global<const void> from, int64_t at, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return static_cast<Global<const float>>(from)[at];
  return widen_one(static_cast<Global<const uint16_t>>(from)[at], dtype);
}

JK_INLINE void store_one(Global<void> to, int64_t at, Dtype dtype, float number) {
  if (dtype == Dtype::kFloat32) static_cast<Global<float>>(to)[at] = number;
  else static_cast<Global<uint16_t>>(to)[at] = narrow_one(number, dtype);
}

}  // namespace jk
