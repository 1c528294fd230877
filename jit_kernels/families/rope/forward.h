// y = rotate(round(rms_norm(x) * weight)), a team to a head. y may be x itself.
#pragma once

#include "heads.h"

// Reads a head once and keeps it in registers. It has at most 32 packs, and is dense and aligned to 16 bytes, as
// are the weight and the matrices. Heads of one token share their matrices.
template <bool Split, typename Scalar>
JK_INLINE void forward_in_registers(jk::Global<const Scalar> x, jk::Global<const void> matrices,
                                    jk::Global<const void> weight, jk::Global<Scalar> y, jk::Uniform<Heads> plan,
                                    Task task) {
  jk::Uniform<Side> side = plan.sides[task.side];
  const Team team = task.team;
  const uint32_t column = column_of<Split>(team.lane, plan);
  const Batch<Scalar, kForwardHeads> batch = fetch<kForwardHeads>(x, side.x, task, 0, column, plan.width);
  const Share<Split> share = share_of<Split>(task, matrices, weight, plan);

  jk::Floats<kForwardHeads> squares = {};
#pragma unroll
  for (int h = 0; h < kForwardHeads; ++h) {
    const jk::Floats<kPack> numbers = jk::widen(batch.packs[h]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares.at[h] += numbers.at[i] * numbers.at[i];
  }
  squares = jk::sum_over_lanes(squares, team.size);

  y += jk::start(side.y, task.first) + column;
#pragma unroll
  for (int h = 0; h < kForwardHeads; ++h) {
    const float factor = jk::rsqrt_of(squares.at[h] * plan.per_width + plan.eps);
    jk::Floats<kPack> numbers = jk::widen(share.traded(batch.packs[h]));
#pragma unroll
    for (int i = 0; i < kPack; ++i) numbers.at[i] = numbers.at[i] * factor * share.weights.at[i];
    numbers = share.template turned<false>(jk::widen(jk::narrow<Scalar>(numbers)));
    const jk::Words<Scalar, kPack> result = share.traded(jk::narrow<Scalar>(numbers));
    if (share.real && h < task.heads) jk::store(y + h * side.y.inner, result);
  }
}

// Any width, strides and alignment, and matrices that differ by head. A pair has one owner, who reads both of its
// numbers before writing either.
JK_INLINE void forward_looped(jk::Global<const void> x, jk::Global<const void> matrices, jk::Global<const void> weight,
                              jk::Global<void> y, jk::Uniform<Heads> plan, Task task) {
  jk::Uniform<Side> side = plan.sides[task.side];
  const Team team = task.team;
  const jk::Row<const void> weights = jk::row(weight, side.weight, jk::Place{});
  jk::Place place = task.first;
  for (uint32_t h = 0; h < plan.span; ++h, ++place.inner) {
    const jk::Row<const void> numbers = jk::row(x, side.x, place);
    jk::Floats<1> squares = {};
    for (uint32_t column = team.lane; column < plan.width && h < task.heads; column += team.size) {
      squares.at[0] += numbers[column] * numbers[column];
    }
    const float factor = jk::rsqrt_of(jk::sum_over_lanes(squares, team.size).at[0] * plan.per_width + plan.eps);
    if (h >= task.heads) continue;

    const jk::Row<void> results = jk::row(y, side.y, place);
    const Rotation rotation = rotation_at(place, matrices, plan);
    for (uint32_t pair = team.lane; pair < rotation.pairs; pair += team.size) {
      const uint32_t i = rotation.column(pair, 0), j = rotation.column(pair, 1);
      const float a = jk::rounded(numbers[i] * factor * weights[i], side.x.dtype);
      const float b = jk::rounded(numbers[j] * factor * weights[j], side.x.dtype);
      results.set(i, rotation.entry(pair, 0, 0) * a + rotation.entry(pair, 0, 1) * b);
      results.set(j, rotation.entry(pair, 1, 0) * a + rotation.entry(pair, 1, 1) * b);
    }
    for (uint32_t column = plan.rotated + team.lane; column < plan.width; column += team.size) {
      results.set(column, numbers[column] * factor * weights[column]);
    }
  }
}
