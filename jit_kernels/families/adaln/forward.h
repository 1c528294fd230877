// y = norm(x) * (1 + scale) + shift, a team to a row, in fp32 and rounded once. y is contiguous.
#pragma once

#include "norm.h"

struct Forward {
  jk::Layout x, scale, shift;
  Rows rows;
};

// Reads the row once and keeps it in registers: 2 bytes in and 2 out for each number, as in a copy. A scale and a
// shift that rows share stay in the cache. Every row of every operand is dense and aligned to 16 bytes.
template <int Packs, typename Scalar>
JK_INLINE void forward_in_registers(jk::Global<const Scalar> x, jk::Global<const void> scale,
                                    jk::Global<const void> shift, jk::Global<Scalar> y, jk::Uniform<Forward> plan,
                                    uint32_t block, jk::TeamSums sums) {
  const jk::Team team = sums.team;
  const Task task = task_of(team, block, plan.rows);
  const uint32_t width = plan.rows.width;
  const Held<Scalar, Packs> held = hold<Packs>(x + jk::start(plan.x, task.place), width, team);
  const int64_t scales = jk::start(plan.scale, task.place), shifts = jk::start(plan.shift, task.place);

  const float centre = centre_of(held, sums, plan.rows);
  jk::Floats<2> moments = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, team) >= width) continue;
    const jk::Floats<kPack> numbers = jk::widen(held.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float deviation = numbers.at[i] - centre;
      moments.at[0] += deviation, moments.at[1] += deviation * deviation;
    }
  }
  moments = sums.of(moments);
  const Norm norm = norm_from(moments.at[0], moments.at[1], plan.rows);

#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const uint32_t column = column_of(p, team);
    if (column >= width || !task.real) continue;
    const jk::Floats<kPack> times = jk::load<kPack>(scale, scales + column, plan.scale.dtype);
    const jk::Floats<kPack> plus = jk::load<kPack>(shift, shifts + column, plan.shift.dtype);
    jk::Floats<kPack> numbers = jk::widen(held.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) numbers.at[i] = norm.of(numbers.at[i] - centre) * (1 + times.at[i]) + plus.at[i];
    jk::store(y + int64_t(task.number) * width + column, jk::narrow<Scalar>(numbers));
  }
}

// Any width, strides and alignment. The later passes over the row find it in the cache.
JK_INLINE void forward_looped(jk::Global<const void> x, jk::Global<const void> scale, jk::Global<const void> shift,
                              jk::Global<void> y, jk::Uniform<Forward> plan, uint32_t block, jk::TeamSums sums) {
  const jk::Team team = sums.team;
  const Task task = task_of(team, block, plan.rows);
  const uint32_t width = plan.rows.width;
  const jk::Row<const void> numbers = jk::row(x, plan.x, task.place);

  const float centre = centre_of(numbers, sums, plan.rows);
  jk::Floats<2> moments = {};
  for (uint32_t column = team.lane; column < width; column += team.size) {
    const float deviation = numbers[column] - centre;
    moments.at[0] += deviation, moments.at[1] += deviation * deviation;
  }
  moments = sums.of(moments);
  const Norm norm = norm_from(moments.at[0], moments.at[1], plan.rows);

  if (!task.real) return;
  const jk::Row<const void> times = jk::row(scale, plan.scale, task.place);
  const jk::Row<const void> plus = jk::row(shift, plan.shift, task.place);
  for (uint32_t column = team.lane; column < width; column += team.size) {
    const float result = norm.of(numbers[column] - centre) * (1 + times[column]) + plus[column];
    jk::store_one(y, int64_t(task.number) * width + column, plan.x.dtype, result);
  }
}
