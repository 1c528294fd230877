// What all the adaLN kernels share: where a team's row is, and how its sums become a norm.
#pragma once

#include "divisor.h"
#include "rows.h"
#include "team.h"

JK_CONSTANT int kPack = 8;  // numbers that a thread takes at once: 16 bytes of a half type
JK_CONSTANT int kMostThreads = 512;

struct Rows {
  jk::Divisor<uint32_t> middle, inner;  // teams along those axes
  uint32_t teams, width;
  uint32_t centred;  // 1 for a layer norm, and 0 for an RMS norm
  float per_width, eps;
};

struct Task {
  uint32_t number;
  jk::Place place;
  bool real;  // a spare team of the last block reads the last row, since it takes part in the sums
};

JK_INLINE Task task_of(jk::Team team, uint32_t block, jk::Uniform<Rows> rows) {
  const uint32_t number = block * team.count + team.index;
  uint32_t rest = number < rows.teams ? number : rows.teams - 1;
  const uint32_t inner = jk::take_digit(rest, rows.inner), middle = jk::take_digit(rest, rows.middle);
  return {number, {rest, middle, inner}, number < rows.teams};
}

// A layer norm subtracts a first estimate of the mean before it squares anything, so a mean far larger than the
// spread cancels nothing. The mean of those deviations is the estimate's own rounding error, and corrects it.
struct Norm {
  float residual, factor;

  JK_INLINE float of(float deviation) const { return (deviation - residual) * factor; }
};

JK_INLINE Norm norm_from(float deviations, float squares, jk::Uniform<Rows> rows) {
  const float residual = rows.centred ? deviations * rows.per_width : 0.0f;
  const float variance = squares * rows.per_width - residual * residual;
  return {residual, jk::rsqrt_of((variance < 0 ? 0.0f : variance) + rows.eps)};
}

// The first estimate of the mean, for a row in registers. Packs past its end hold zeros.
template <typename Scalar, int Packs>
struct Held {
  jk::Words<Scalar, kPack> packs[Packs];
};

template <typename Scalar, int Packs>
JK_INLINE float centre_of(Held<Scalar, Packs> x, jk::Local<jk::TeamSums> sums, jk::Uniform<Rows> rows) {
  if (!rows.centred) return 0;
  jk::Floats<1> total = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const jk::Floats<kPack> numbers = jk::widen(x.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) total.at[0] += numbers.at[i];
  }
  return sums.of(total).at[0] * rows.per_width;
}

JK_INLINE float centre_of(jk::Row<const void> x, jk::Local<jk::TeamSums> sums, jk::Uniform<Rows> rows) {
  if (!rows.centred) return 0;
  jk::Floats<1> total = {};
  for (uint32_t column = sums.team.lane; column < rows.width; column += sums.team.size) total.at[0] += x[column];
  return sums.of(total).at[0] * rows.per_width;
}

// Neighbouring threads hold neighbouring packs.
JK_INLINE uint32_t column_of(int pack, jk::Team team) { return (pack * team.size + team.lane) * kPack; }

template <int Packs, typename Scalar>
JK_INLINE Held<Scalar, Packs> hold(jk::Global<const Scalar> row, uint32_t width, jk::Team team) {
  Held<Scalar, Packs> held = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, team) < width) held.packs[p] = jk::load<kPack>(row + column_of(p, team));
  }
  return held;
}
