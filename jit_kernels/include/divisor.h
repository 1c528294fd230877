// Division by a number that is known at launch but not at compile time. A GPU has no instruction for it,
// and the routine that stands in costs about twenty.
#pragma once

#include "portable.h"

namespace jk {

template <typename Index>
struct Divisor;

// `families/divisor.py` works out the fields.
template <>
struct Divisor<uint32_t> {
  uint32_t value, multiplier, shift;
};

template <>
struct Divisor<uint64_t> {
  uint64_t value;
};

// One multiplication and one shift, exact for `n` below 2^31 (the method of Granlund and Montgomery).
JK_INLINE uint32_t quotient(uint32_t n, Uniform<Divisor<uint32_t>> by) {
  return (high_product(n, by.multiplier) + n) >> by.shift;
}

JK_INLINE uint64_t quotient(uint64_t n, Uniform<Divisor<uint64_t>> by) { return n / by.value; }

// Takes the lowest digit, in base `base`, off `rest`.
template <typename Index>
JK_INLINE Index take_digit(Local<Index> rest, Uniform<Divisor<Index>> base) {
  const Index whole = rest;
  rest = quotient(whole, base);
  return whole - rest * base.value;
}

}  // namespace jk
