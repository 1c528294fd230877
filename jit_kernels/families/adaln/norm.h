// What all the adaLN kernels share: where a block's row is, how it is held, and its mean.
//
// A layer norm subtracts the mean before it squares anything, so a mean far larger than the spread cancels nothing.
#pragma once

#include "divisor.h"
#include "rows.h"
#include "sums.h"

JK_CONSTANT int kPack = 8;  // numbers that a thread takes at once: 16 bytes of a half type

struct Rows {
  jk::Divisor<uint32_t> middle, inner;  // blocks along those axes
  uint32_t width;
  uint32_t centred;  // 1 for a layer norm, and 0 for an RMS norm
  float per_width, eps;
};

JK_INLINE jk::Place place_of(uint32_t block, jk::Uniform<Rows> rows) {
  const uint32_t inner = jk::take_digit(block, rows.inner), middle = jk::take_digit(block, rows.middle);
  return {block, middle, inner};
}

JK_INLINE float factor_from(float squares, jk::Uniform<Rows> rows) {
  return jk::rsqrt_of(squares * rows.per_width + rows.eps);
}

// One thread's part of a row. Neighbouring threads hold neighbouring packs.
template <typename Scalar, int Packs>
struct Held {
  jk::Words<Scalar, kPack> packs[Packs];
};

JK_INLINE uint32_t column_of(int pack, jk::Block block) { return (pack * block.size + block.member) * kPack; }

// Past the end of the row it reads the first pack, to be ignored: that is cheaper than a branch round each load.
template <int Packs, typename Scalar>
JK_INLINE Held<Scalar, Packs> hold(jk::Global<const Scalar> row, uint32_t width, jk::Block block) {
  Held<Scalar, Packs> held;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    held.packs[p] = jk::load<kPack>(row + (column_of(p, block) < width ? column_of(p, block) : 0));
  }
  return held;
}

// As two numbers, since the rounding error of one can be as large as the row's spread.
struct Mean {
  float high, low;

  JK_INLINE float deviation(float x) const { return x - high - low; }
};

// From an estimate, and the sum of the row's differences from that. For a row of equal numbers it is exact.
JK_INLINE Mean refined(float estimate, float excess, jk::Uniform<Rows> rows) {
  const float high = estimate + excess * rows.per_width;
  return {high, jk::fused(estimate - high, float(rows.width), excess) * rows.per_width};
}

template <typename Scalar, int Packs>
JK_INLINE float excess_over(float estimate, Held<Scalar, Packs> x, uint32_t width, jk::Local<jk::Block> block) {
  float total = 0;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const jk::Floats<kPack> numbers = jk::widen(x.packs[p]);
    float part = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) part += numbers.at[i] - estimate;
    if (column_of(p, block) < width) total += part;
  }
  return block.sum(total);
}

JK_INLINE float excess_over(float estimate, jk::Row<const void> x, uint32_t width, jk::Local<jk::Block> block) {
  float total = 0;
  for (uint32_t column = block.member; column < width; column += block.size) total += x[column] - estimate;
  return block.sum(total);
}

// Half-precision numbers that lie close together sum all but exactly in fp32. Wider ones need a second pass.
template <typename Numbers>
JK_INLINE Mean mean_of(Numbers x, bool wide, jk::Uniform<Rows> rows, jk::Local<jk::Block> block) {
  const float total = excess_over(0, x, rows.width, block), estimate = total * rows.per_width;
  if (wide) return refined(estimate, excess_over(estimate, x, rows.width, block), rows);
  return refined(estimate, jk::fused(-estimate, float(rows.width), total), rows);
}
