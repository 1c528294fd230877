// y = norm(x) * (1 + scale) + shift, a block to a row, in fp32 and rounded once. y is contiguous.
#pragma once

#include "norm.h"

struct Forward {
  jk::Layout x, scale, shift;
  Rows rows;
};

// Reads the row once and keeps it in registers: 2 bytes in and 2 out for each number, as in a copy. A scale and a
// shift that rows share stay in the cache. Every row of every operand is dense and aligned to 16 bytes.
template <int Packs, bool Centred, typename Scalar, typename Modulation>
JK_INLINE void forward_in_registers(jk::Global<const Scalar> x, jk::Global<const Modulation> scale,
                                    jk::Global<const Modulation> shift, jk::Global<Scalar> y,
                                    jk::Uniform<Forward> plan, jk::Block block) {
  const jk::Place place = place_of(block.number, plan.rows);
  const uint32_t width = plan.rows.width;
  // All loads go out before the first sum, so that the row waits for memory only once.
  const Held<Scalar, Packs> held = hold<Packs>(x + jk::start(plan.x, place), width, block);
  const Held<Modulation, Packs> scales = hold<Packs>(scale + jk::start(plan.scale, place), width, block);
  const Held<Modulation, Packs> shifts = hold<Packs>(shift + jk::start(plan.shift, place), width, block);

  const Mean mean = Centred ? mean_of(held, sizeof(Scalar) == 4, plan.rows, block) : Mean{};
  float squares = 0;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const jk::Floats<kPack> numbers = jk::widen(held.packs[p]);
    float part = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) part += mean.deviation(numbers.at[i]) * mean.deviation(numbers.at[i]);
    if (column_of(p, block) < width) squares += part;
  }
  const float factor = factor_from(block.sum(squares), plan.rows);

  y += int64_t(block.number) * width;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const jk::Floats<kPack> times = jk::widen(scales.packs[p]), plus = jk::widen(shifts.packs[p]);
    jk::Floats<kPack> numbers = jk::widen(held.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      numbers.at[i] = mean.deviation(numbers.at[i]) * (factor * times.at[i] + factor) + plus.at[i];
    }
    const jk::Words<Scalar, kPack> result = jk::narrow<Scalar>(numbers);
    if (column_of(p, block) < width) jk::store(y + column_of(p, block), result);
  }
}

// Any width, strides and alignment. The later passes over the row find it in the cache.
JK_INLINE void forward_looped(jk::Global<const void> x, jk::Global<const void> scale, jk::Global<const void> shift,
                              jk::Global<void> y, jk::Uniform<Forward> plan, jk::Block block) {
  const jk::Place place = place_of(block.number, plan.rows);
  const uint32_t width = plan.rows.width;
  const jk::Row<const void> numbers = jk::row(x, plan.x, place);

  const bool wide = plan.x.dtype == jk::Dtype::kFloat32;
  const Mean mean = plan.rows.centred ? mean_of(numbers, wide, plan.rows, block) : Mean{};
  float squares = 0;
  for (uint32_t column = block.member; column < width; column += block.size) {
    const float deviation = mean.deviation(numbers[column]);
    squares += deviation * deviation;
  }
  const float factor = factor_from(block.sum(squares), plan.rows);

  const jk::Row<const void> times = jk::row(scale, plan.scale, place), plus = jk::row(shift, plan.shift, place);
  const jk::Row<void> results = {y, int64_t(block.number) * width, 1, plan.x.dtype};
  for (uint32_t column = block.member; column < width; column += block.size) {
    results.set(column, mean.deviation(numbers[column]) * (factor * times[column] + factor) + plus[column]);
  }
}
