// Division by a number that is known at launch but not at compile time. A GPU has no instruction for it,
// and the routine that stands in costs about twenty.
#pragma once

#include <stdint.h>

namespace jk {

template <typename Index>
struct Divisor;

// One multiplication and one shift, exact for dividends below 2^31 (Granlund and Montgomery, "Division by
// Invariant Integers using Multiplication", 1994). `families/divisor.py` works out the fields.
template <>
struct Divisor<uint32_t> {
  uint32_t value, multiplier, shift;

  __device__ __forceinline__ uint32_t quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

template <>
struct Divisor<uint64_t> {
  uint64_t value;

  __device__ __forceinline__ uint64_t quotient(uint64_t n) const { return n / value; }
};

// Takes the lowest digit, in base `base`, off `rest`.
template <typename Index>
__device__ __forceinline__ Index take_digit(Index& rest, const Divisor<Index>& base) {
  const Index whole = rest;
  rest = base.quotient(whole);
  return whole - rest * base.value;
}

}  // namespace jk
