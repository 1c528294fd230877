// With n = rms_norm(x), and u the incoming gradient turned by the transposed matrices:
//
//   dx = (u * weight - n * mean(u * weight * n)) / rms(x)
//   dweight = sum of u * n over all heads and tokens
//
// The norm is computed again, so forward saves nothing. `partials` gets rows of that sum for `fold`.
#pragma once

#include "heads.h"

// For the inputs that `forward_in_registers` takes. A block leaves one row, by way of `kMostThreads * kPack` floats
// of `scratch`.
template <bool Split, typename Scalar>
JK_INLINE void backward_in_registers(jk::Global<const Scalar> x, jk::Global<const void> matrices,
                                     jk::Global<const void> weight, jk::Global<const Scalar> dy, jk::Global<Scalar> dx,
                                     jk::Global<float> partials, jk::Uniform<Heads> plan, Task task,
                                     jk::Shared<float> scratch) {
  jk::Uniform<Side> side = plan.sides[task.side];
  const Team team = task.team;
  const Share<Split> share = share_of<Split>(task, matrices, weight, plan);
  const uint32_t column = column_of<Split>(team.lane, plan);
  dx += jk::start(side.dx, task.first) + column;
  jk::Floats<kPack> weight_sums = {};

  for (uint32_t first = 0; first < plan.span; first += kBackwardHeads) {
    const Batch<Scalar, kBackwardHeads> inputs = fetch<kBackwardHeads>(x, side.x, task, first, column, plan.width);
    const Batch<Scalar, kBackwardHeads> gradients = fetch<kBackwardHeads>(dy, side.y, task, first, column, plan.width);
#pragma unroll
    for (int h = 0; h < kBackwardHeads; ++h) {
      const jk::Floats<kPack> numbers = jk::widen(share.traded(inputs.packs[h]));
      const jk::Floats<kPack> u = share.template turned<true>(jk::widen(share.traded(gradients.packs[h])));
      jk::Floats<2> totals = {};
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        totals.at[0] += numbers.at[i] * numbers.at[i], totals.at[1] += u.at[i] * share.weights.at[i] * numbers.at[i];
      }
      totals = jk::sum_over_lanes(totals, team.size);
      const bool real = share.real && first + h < task.heads;
      const float factor = real ? jk::rsqrt_of(totals.at[0] * plan.per_width + plan.eps) : 0.0f;
      const float along = totals.at[1] * plan.per_width * factor;

      jk::Floats<kPack> outgoing;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float n = numbers.at[i] * factor;
        outgoing.at[i] = (u.at[i] * share.weights.at[i] - n * along) * factor;
        weight_sums.at[i] += u.at[i] * n;
      }
      const jk::Words<Scalar, kPack> result = share.traded(jk::narrow<Scalar>(outgoing));
      if (real) jk::store(dx + (first + h) * side.dx.inner, result);
    }
  }

  if (!plan.sums_wanted) return;
  const uint32_t pitch = team.size * kPack;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    scratch[team.index * pitch + share.low + i] = weight_sums.at[i];
    scratch[team.index * pitch + share.high + i] = weight_sums.at[kPairs + i];
  }
  jk::barrier();
  for (uint32_t i = team.member(); i < plan.width; i += team.size * team.count) {
    float sum = 0;
    for (uint32_t other = 0; other < team.count; ++other) sum += scratch[other * pitch + i];
    partials[int64_t(task.block) * plan.width + i] = sum;
  }
}

JK_INLINE float turned_back(jk::Row<const void> dy, uint32_t column, Rotation rotation) {
  if (column >= 2 * rotation.pairs) return dy[column];
  const uint32_t which = rotation.split ? column >= rotation.pairs : column % 2;
  const uint32_t pair = rotation.split ? column - which * rotation.pairs : column / 2;
  return rotation.entry(pair, 0, which) * dy[rotation.column(pair, 0)] +
         rotation.entry(pair, 1, which) * dy[rotation.column(pair, 1)];
}

// For any input. Each team leaves a row, which grows in memory.
JK_INLINE void backward_looped(jk::Global<const void> x, jk::Global<const void> matrices, jk::Global<const void> weight,
                               jk::Global<const void> dy, jk::Global<void> dx, jk::Global<float> partials,
                               jk::Uniform<Heads> plan, Task task) {
  jk::Uniform<Side> side = plan.sides[task.side];
  const Team team = task.team;
  const jk::Row<const void> weights = jk::row(weight, side.weight, jk::Place{});
  const int64_t sums = (int64_t(task.block) * team.count + team.index) * plan.width;
  for (uint32_t column = team.lane; column < plan.width && plan.sums_wanted; column += team.size) {
    partials[sums + column] = 0;
  }

  jk::Place place = task.first;
  for (uint32_t h = 0; h < plan.span; ++h, ++place.inner) {
    const jk::Row<const void> numbers = jk::row(x, side.x, place), incoming = jk::row(dy, side.y, place);
    const Rotation rotation = rotation_at(place, matrices, plan);
    const uint32_t width = h < task.heads ? plan.width : 0;
    jk::Floats<2> totals = {};
    for (uint32_t column = team.lane; column < width; column += team.size) {
      totals.at[0] += numbers[column] * numbers[column];
      totals.at[1] += turned_back(incoming, column, rotation) * weights[column] * numbers[column];
    }
    totals = jk::sum_over_lanes(totals, team.size);
    const float factor = jk::rsqrt_of(totals.at[0] * plan.per_width + plan.eps);
    const float along = totals.at[1] * plan.per_width * factor;

    const jk::Row<void> outgoing = jk::row(dx, side.dx, place);
    for (uint32_t column = team.lane; column < width; column += team.size) {
      const float n = numbers[column] * factor, u = turned_back(incoming, column, rotation);
      outgoing.set(column, (u * weights[column] - n * along) * factor);
      if (plan.sums_wanted) partials[sums + column] += u * n;
    }
  }
}
