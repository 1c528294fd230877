// With n = (x - mean(x)) * factor and g = dy * (1 + scale):
//
//   dx = (g - mean(g) - n * mean(g * n)) * factor      an RMS norm has neither mean(x) nor mean(g)
//   dscale = sum of dy * n,  dshift = sum of dy        over the rows that share them
//
// The norm is computed again, which costs no memory traffic, so forward saves nothing. A block takes a run of rows
// that share a scale and a shift, and leaves one row of each sum for `fold`.
#pragma once

#include "norm.h"

struct Backward {
  jk::Layout x, scale, dy, dx;
  Rows rows;
  uint32_t length;  // rows along the inner axis
  uint32_t sums_wanted;
  jk::Dtype dscale, dshift;  // fp32, unless a run is one row and its sums are final
};

// Blocks take turns along the inner axis, so that at any moment they are reading neighbouring rows.
JK_INLINE jk::Place next_in_run(jk::Place place, jk::Uniform<Backward> plan) {
  return {place.outer, place.middle, place.inner + plan.rows.inner.value};
}

// All that dx needs to know about its row.
struct Slopes {
  float factor, mean_g, mean_gn;

  JK_INLINE float dx(float g, float n) const { return (g - mean_g - n * mean_gn) * factor; }
};

JK_INLINE void add_to(jk::Local<jk::Floats<3>> totals, float deviation, float g) {
  totals.at[0] += deviation * deviation, totals.at[1] += g, totals.at[2] += g * deviation;
}

JK_INLINE Slopes slopes_from(jk::Floats<3> totals, jk::Uniform<Rows> rows) {
  const float factor = factor_from(totals.at[0], rows);
  return {factor, rows.centred ? totals.at[1] * rows.per_width : 0.0f, totals.at[2] * rows.per_width * factor};
}

// The sums fill the registers, so few threads fit. Each hides the latency by fetching a row ahead.
template <int Packs, typename Scalar>
JK_INLINE void backward_in_registers(jk::Global<const Scalar> x, jk::Global<const void> scale,
                                     jk::Global<const Scalar> dy, jk::Global<Scalar> dx, jk::Global<void> dscale,
                                     jk::Global<void> dshift, jk::Uniform<Backward> plan, jk::Block block) {
  jk::Place place = place_of(block.number, plan.rows);
  const uint32_t width = plan.rows.width;
  Held<Scalar, Packs> next_x = hold<Packs>(x + jk::start(plan.x, place), width, block);
  Held<Scalar, Packs> next_dy = hold<Packs>(dy + jk::start(plan.dy, place), width, block);

  jk::Floats<kPack> scales[Packs] = {}, scale_sums[Packs] = {}, shift_sums[Packs] = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, block) >= width) continue;
    scales[p] = jk::load<kPack>(scale, jk::start(plan.scale, place) + column_of(p, block), plan.scale.dtype);
  }

  for (; place.inner < plan.length; place = next_in_run(place, plan)) {
    const Held<Scalar, Packs> held_x = next_x, held_dy = next_dy;
    const jk::Place next = next_in_run(place, plan);
    if (next.inner < plan.length) {
      next_x = hold<Packs>(x + jk::start(plan.x, next), width, block);
      next_dy = hold<Packs>(dy + jk::start(plan.dy, next), width, block);
    }

    const Mean mean = plan.rows.centred ? mean_of(held_x, sizeof(Scalar) == 4, plan.rows, block) : Mean{};
    jk::Floats<3> totals = {};
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (column_of(p, block) >= width) continue;
      const jk::Floats<kPack> numbers = jk::widen(held_x.packs[p]), incoming = jk::widen(held_dy.packs[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        add_to(totals, mean.deviation(numbers.at[i]), incoming.at[i] * scales[p].at[i] + incoming.at[i]);
      }
    }
    const Slopes slopes = slopes_from(block.sum(totals), plan.rows);

#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (column_of(p, block) >= width) continue;
      const jk::Floats<kPack> numbers = jk::widen(held_x.packs[p]), incoming = jk::widen(held_dy.packs[p]);
      jk::Floats<kPack> outgoing;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float n = mean.deviation(numbers.at[i]) * slopes.factor;
        outgoing.at[i] = slopes.dx(incoming.at[i] * scales[p].at[i] + incoming.at[i], n);
        scale_sums[p].at[i] += incoming.at[i] * n, shift_sums[p].at[i] += incoming.at[i];
      }
      jk::store(dx + jk::start(plan.dx, place) + column_of(p, block), jk::narrow<Scalar>(outgoing));
    }
  }

#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, block) >= width || !plan.sums_wanted) continue;
    const int64_t at = int64_t(block.number) * width + column_of(p, block);
    jk::store(dscale, at, plan.dscale, scale_sums[p]);
    jk::store(dshift, at, plan.dshift, shift_sums[p]);
  }
}

// Any width, strides and alignment. The sums grow in memory, where each has one owner.
JK_INLINE void backward_looped(jk::Global<const void> x, jk::Global<const void> scale, jk::Global<const void> dy,
                               jk::Global<void> dx, jk::Global<void> dscale, jk::Global<void> dshift,
                               jk::Uniform<Backward> plan, jk::Block block) {
  jk::Place place = place_of(block.number, plan.rows);
  const uint32_t width = plan.rows.width;
  const jk::Row<const void> scales = jk::row(scale, plan.scale, place);
  const jk::Row<void> scale_sums = {dscale, int64_t(block.number) * width, 1, plan.dscale};
  const jk::Row<void> shift_sums = {dshift, int64_t(block.number) * width, 1, plan.dshift};

  for (bool first = true; place.inner < plan.length; place = next_in_run(place, plan), first = false) {
    const jk::Row<const void> numbers = jk::row(x, plan.x, place), incoming = jk::row(dy, plan.dy, place);
    const bool wide = plan.x.dtype == jk::Dtype::kFloat32;
    const Mean mean = plan.rows.centred ? mean_of(numbers, wide, plan.rows, block) : Mean{};
    jk::Floats<3> totals = {};
    for (uint32_t column = block.member; column < width; column += block.size) {
      add_to(totals, mean.deviation(numbers[column]), incoming[column] * (1 + scales[column]));
    }
    const Slopes slopes = slopes_from(block.sum(totals), plan.rows);

    const jk::Row<void> outgoing = jk::row(dx, plan.dx, place);
    for (uint32_t column = block.member; column < width; column += block.size) {
      const float n = mean.deviation(numbers[column]) * slopes.factor, gradient = incoming[column];
      outgoing.set(column, slopes.dx(gradient * (1 + scales[column]), n));
      if (!plan.sums_wanted) continue;
      scale_sums.set(column, (first ? 0.0f : scale_sums[column]) + gradient * n);
      shift_sums.set(column, (first ? 0.0f : shift_sums[column]) + gradient);
    }
  }
}
