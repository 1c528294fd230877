// With n = norm(x) and g = dy * (1 + scale):
//
//   dx = (g - mean(g) - n * mean(g * n)) / deviation      an RMS norm has no mean(g)
//   dscale = sum of dy * n,  dshift = sum of dy           over the rows that share them
//
// The norm is computed again, which costs no memory traffic, so forward saves nothing. A team takes a run of rows
// that share a scale and a shift, and leaves one row of each sum for `fold`.
#pragma once

#include "norm.h"

struct Backward {
  jk::Layout x, scale, dy, dx;
  Rows rows;
  uint32_t length, run;  // rows along the inner axis, and at most in a run
  uint32_t sums_wanted;
  jk::Dtype dscale, dshift;  // fp32, unless a run is one row and its sums are final
};

// Teams take turns along the inner axis, so that at any moment they are reading neighbouring rows.
JK_INLINE Task along_run(Task task, uint32_t turn, jk::Uniform<Backward> plan) {
  const uint32_t inner = task.place.inner + turn * plan.rows.inner.value;
  task.real &= inner < plan.length;
  if (task.real) task.place.inner = inner;
  return task;
}

// All that dx needs to know about its row.
struct Slopes {
  Norm norm;
  float mean_g, mean_gn;

  JK_INLINE float dx(float g, float n) const { return (g - mean_g - n * mean_gn) * norm.factor; }
};

JK_INLINE void add_to(jk::Local<jk::Floats<4>> totals, float deviation, float g) {
  totals.at[0] += deviation, totals.at[1] += deviation * deviation, totals.at[2] += g, totals.at[3] += g * deviation;
}

JK_INLINE Slopes slopes_from(jk::Floats<4> totals, jk::Uniform<Rows> rows) {
  const Norm norm = norm_from(totals.at[0], totals.at[1], rows);
  const float mean_g = rows.centred ? totals.at[2] * rows.per_width : 0.0f;
  return {norm, mean_g, (totals.at[3] * rows.per_width - norm.residual * mean_g) * norm.factor};
}

// The sums fill the registers, so few threads fit. Each hides the latency by fetching a row ahead.
template <int Packs, typename Scalar>
JK_INLINE void backward_in_registers(jk::Global<const Scalar> x, jk::Global<const void> scale,
                                     jk::Global<const Scalar> dy, jk::Global<Scalar> dx, jk::Global<void> dscale,
                                     jk::Global<void> dshift, jk::Uniform<Backward> plan, uint32_t block,
                                     jk::TeamSums sums) {
  const jk::Team team = sums.team;
  const Task first = task_of(team, block, plan.rows);
  const uint32_t width = plan.rows.width;
  Held<Scalar, Packs> next_x = hold<Packs>(x + jk::start(plan.x, first.place), width, team);
  Held<Scalar, Packs> next_dy = hold<Packs>(dy + jk::start(plan.dy, first.place), width, team);

  jk::Floats<kPack> gains[Packs] = {}, scale_sums[Packs] = {}, shift_sums[Packs] = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, team) >= width) continue;
    gains[p] = jk::load<kPack>(scale, jk::start(plan.scale, first.place) + column_of(p, team), plan.scale.dtype);
#pragma unroll
    for (int i = 0; i < kPack; ++i) gains[p].at[i] += 1;
  }

  for (uint32_t turn = 0; turn < plan.run; ++turn) {
    const Task task = along_run(first, turn, plan), next = along_run(first, turn + 1, plan);
    const Held<Scalar, Packs> held_x = next_x, held_dy = next_dy;
    if (next.real) {
      next_x = hold<Packs>(x + jk::start(plan.x, next.place), width, team);
      next_dy = hold<Packs>(dy + jk::start(plan.dy, next.place), width, team);
    }

    const float centre = centre_of(held_x, sums, plan.rows);
    jk::Floats<4> totals = {};
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (column_of(p, team) >= width) continue;
      const jk::Floats<kPack> numbers = jk::widen(held_x.packs[p]), incoming = jk::widen(held_dy.packs[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) add_to(totals, numbers.at[i] - centre, incoming.at[i] * gains[p].at[i]);
    }
    const Slopes slopes = slopes_from(sums.of(totals), plan.rows);

#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (column_of(p, team) >= width || !task.real) continue;
      const jk::Floats<kPack> numbers = jk::widen(held_x.packs[p]), incoming = jk::widen(held_dy.packs[p]);
      jk::Floats<kPack> outgoing;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float n = slopes.norm.of(numbers.at[i] - centre);
        outgoing.at[i] = slopes.dx(incoming.at[i] * gains[p].at[i], n);
        scale_sums[p].at[i] += incoming.at[i] * n, shift_sums[p].at[i] += incoming.at[i];
      }
      jk::store(dx + jk::start(plan.dx, task.place) + column_of(p, team), jk::narrow<Scalar>(outgoing));
    }
  }

#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, team) >= width || !first.real || !plan.sums_wanted) continue;
    const int64_t at = int64_t(first.number) * width + column_of(p, team);
    jk::store(dscale, at, plan.dscale, scale_sums[p]);
    jk::store(dshift, at, plan.dshift, shift_sums[p]);
  }
}

// Any width, strides and alignment. The sums grow in memory, where each has one owner.
JK_INLINE void backward_looped(jk::Global<const void> x, jk::Global<const void> scale, jk::Global<const void> dy,
                               jk::Global<void> dx, jk::Global<void> dscale, jk::Global<void> dshift,
                               jk::Uniform<Backward> plan, uint32_t block, jk::TeamSums sums) {
  const jk::Team team = sums.team;
  const Task first = task_of(team, block, plan.rows);
  const uint32_t width = plan.rows.width;
  const jk::Row<const void> times = jk::row(scale, plan.scale, first.place);
  const jk::Row<void> scale_sums = {dscale, int64_t(first.number) * width, 1, plan.dscale};
  const jk::Row<void> shift_sums = {dshift, int64_t(first.number) * width, 1, plan.dshift};

  for (uint32_t turn = 0; turn < plan.run; ++turn) {
    const Task task = along_run(first, turn, plan);
    const jk::Row<const void> numbers = jk::row(x, plan.x, task.place), incoming = jk::row(dy, plan.dy, task.place);
    const float centre = centre_of(numbers, sums, plan.rows);
    jk::Floats<4> totals = {};
    for (uint32_t column = team.lane; column < width; column += team.size) {
      add_to(totals, numbers[column] - centre, incoming[column] * (1 + times[column]));
    }
    const Slopes slopes = slopes_from(sums.of(totals), plan.rows);

    const jk::Row<void> outgoing = jk::row(dx, plan.dx, task.place);
    for (uint32_t column = team.lane; column < width && task.real; column += team.size) {
      const float n = slopes.norm.of(numbers[column] - centre), gradient = incoming[column];
      outgoing.set(column, slopes.dx(gradient * (1 + times[column]), n));
      if (!plan.sums_wanted) continue;
      scale_sums.set(column, (turn ? scale_sums[column] : 0.0f) + gradient * n);
      shift_sums.set(column, (turn ? shift_sums[column] : 0.0f) + gradient);
    }
  }
}
