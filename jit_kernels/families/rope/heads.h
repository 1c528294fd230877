// What all the RoPE kernels share: which heads a team takes, and how a thread comes to hold whole pairs.
#pragma once

#include "divisor.h"
#include "rows.h"
#include "sums.h"

JK_CONSTANT int kPack = 8;  // numbers of a head that one thread takes: 16 bytes of a half type
JK_CONSTANT int kPairs = kPack / 2;
JK_CONSTANT int kMostThreads = 256;
JK_CONSTANT int kForwardHeads = 4, kBackwardHeads = 2;  // that a thread has in flight

// The threads that share a head: a power of two, up to `jk::kLanes`. A block of (size, count) threads is `count` teams.
struct Team {
  uint32_t lane, index, size, count;

  JK_INLINE uint32_t member() const { return index * size + lane; }
};

// q or k. A place in these is (batch, token, head).
struct Side {
  jk::Layout x, y, dx;  // in backward, y is the incoming gradient
  jk::Layout weight;
  jk::Divisor<uint32_t> spans;  // teams that share a token's heads
  uint32_t heads;
};

struct Heads {
  Side sides[2];
  jk::Layout matrices;                // its step is from pair to pair
  int64_t matrix_row, matrix_column;  // strides within a matrix
  jk::Divisor<uint32_t> spans;        // of both sides together
  jk::Divisor<uint32_t> tokens;
  uint32_t positions;  // batch × tokens
  uint32_t span;       // heads that one team takes
  uint32_t width, rotated, split, sums_wanted;
  float per_width, eps;
};

// A team takes `span` heads of one token, so it needs that token's matrices only once.
struct Task {
  Team team;
  uint32_t side, block;  // the latter among those of its side
  jk::Place first;
  uint32_t heads;  // fewer than `span` at the end of a token, and none past the last token

  template <typename Pointer>
  JK_INLINE Pointer of(Pointer q, Pointer k) const {
    return side ? k : q;
  }
};

// A block works on one side. The blocks of a few tokens' q are followed by those of their k, which so find the
// matrices in the cache.
JK_INLINE Task task_of(Team team, uint32_t block, jk::Uniform<Heads> plan) {
  uint32_t slot = jk::take_digit(block, plan.spans);
  const uint32_t side = slot >= plan.sides[0].spans.value;
  if (side) slot -= plan.sides[0].spans.value;
  jk::Uniform<Side> ours = plan.sides[side];

  uint32_t unit = slot * team.count + team.index;
  const uint32_t head = jk::take_digit(unit, ours.spans) * plan.span;
  uint32_t position = block * team.count + unit, heads = ours.heads - head < plan.span ? ours.heads - head : plan.span;
  if (position >= plan.positions) position = heads = 0;
  const uint32_t token = jk::take_digit(position, plan.tokens);
  return {team, side, block * ours.spans.value + slot, {position, token, head}, heads};
}

// Where a thread's pack begins. For split pairs, neighbours take the two halves in turn. If instead they took
// neighbouring packs, their matrices would lie 128 bytes apart, all in the same banks of the cache.
template <bool Split>
JK_INLINE uint32_t column_of(uint32_t lane, jk::Uniform<Heads> plan) {
  return Split && lane * kPack < plan.rotated ? lane / 2 * kPack + lane % 2 * (plan.rotated / 2) : lane * kPack;
}

// A thread's share of every head in its task: one pack, turned into four whole pairs.
//
// Interleaved pairs are neighbours already. When they are split, the thread with pack a of the first half and its
// neighbour with pack b of the second trade, so that one holds (a0..a3, b0..b3) and the other (a4..a7, b4..b7).
// Memory sees only whole packs that way, and each matrix has one reader.
template <bool Split>
struct Share {
  uint32_t partner;
  uint32_t low, high;  // the columns at which its two groups of four numbers begin, after the trade
  bool real, rotates, second;
  jk::Floats<kPack> weights;
  jk::Floats<4 * kPairs> matrices;

  // Its own inverse.
  template <typename Scalar>
  JK_INLINE jk::Words<Scalar, kPack> traded(jk::Words<Scalar, kPack> pack) const {
    constexpr int kHalf = sizeof(pack) / 8;
#pragma unroll
    for (int i = 0; Split && i < kHalf; ++i) {
      const uint32_t got = jk::shuffle(second ? pack.at[i] : pack.at[kHalf + i], partner);
      pack.at[i] = second ? got : pack.at[i];
      pack.at[kHalf + i] = second ? pack.at[kHalf + i] : got;
    }
    return pack;
  }

  template <bool Transposed>
  JK_INLINE jk::Floats<kPack> turned(jk::Floats<kPack> numbers) const {
    if (!rotates) return numbers;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int i = Split ? pair : 2 * pair, j = Split ? i + kPairs : i + 1;
      const float a = numbers.at[i], b = numbers.at[j];
      numbers.at[i] = matrices.at[4 * pair] * a + matrices.at[4 * pair + (Transposed ? 2 : 1)] * b;
      numbers.at[j] = matrices.at[4 * pair + (Transposed ? 1 : 2)] * a + matrices.at[4 * pair + 3] * b;
    }
    return numbers;
  }
};

template <bool Split>
JK_INLINE Share<Split> share_of(Task task, jk::Global<const void> matrices, jk::Global<const void> weight,
                                jk::Uniform<Heads> plan) {
  const uint32_t lane = task.team.lane;
  Share<Split> share = {};
  share.real = lane * kPack < plan.width;
  share.rotates = lane * kPack < plan.rotated;
  const bool trades = Split && share.rotates;
  share.second = trades && lane % 2;
  share.partner = (task.team.member() ^ trades) % jk::kLanes;
  share.low = lane * (trades ? kPairs : kPack);
  share.high = share.low + (trades ? plan.rotated / 2 : kPairs);
  if (share.rotates) {
    const int64_t at = jk::start(plan.matrices, task.first) + lane * 4 * kPairs;
    share.matrices = jk::load<4 * kPairs>(matrices, at, plan.matrices.dtype);
  }
  if (share.real) {
    share.weights = jk::load_both<kPairs>(weight, share.low, share.high, plan.sides[task.side].weight.dtype);
  }
  return share;
}

// One thread's packs of a few heads, all asked for before the first is used.
template <typename Scalar, int Count>
struct Batch {
  jk::Words<Scalar, kPack> packs[Count];
};

// Heads from `first` on, with zeros for those that the task lacks.
template <int Count, typename Scalar>
JK_INLINE Batch<Scalar, Count> fetch(jk::Global<const Scalar> tensor, jk::Uniform<jk::Layout> layout, Task task,
                                     uint32_t first, uint32_t column, uint32_t width) {
  const int64_t at = jk::start(layout, task.first) + column;
  Batch<Scalar, Count> batch = {};
#pragma unroll
  for (int h = 0; h < Count; ++h) {
    if (column < width && first + h < task.heads) {
      batch.packs[h] = jk::load<kPack>(tensor + at + (first + h) * layout.inner);
    }
  }
  return batch;
}

// One head's matrices, for kernels that take an element at a time.
struct Rotation {
  jk::Row<const void> entries;
  int64_t down, across;
  uint32_t pairs, split;

  JK_INLINE uint32_t column(uint32_t pair, uint32_t which) const {
    return split ? pair + which * pairs : 2 * pair + which;
  }
  JK_INLINE float entry(uint32_t pair, uint32_t i, uint32_t j) const {
    return jk::load_one(entries.data, entries.first + pair * entries.step + i * down + j * across, entries.dtype);
  }
};

JK_INLINE Rotation rotation_at(jk::Place place, jk::Global<const void> matrices, jk::Uniform<Heads> plan) {
  return {jk::row(matrices, plan.matrices, place), plan.matrix_row, plan.matrix_column, plan.rotated / 2, plan.split};
}
