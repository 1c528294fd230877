// Sums and maxima over threads. Their order is fixed, and every thread that takes part gets the same bits.
#pragma once

#include "floats.h"

namespace jk {

struct Sum {
  static JK_INLINE float of(float a, float b) { return a + b; }
  static JK_INLINE float of_none() { return 0; }
};

struct Larger {
  static JK_INLINE float of(float a, float b) { return larger(a, b); }
  static JK_INLINE float of_none() { return -infinity(); }
};

// Over each aligned group of `lanes` threads: a power of two, up to `kLanes`.
template <typename Join, int Count>
JK_INLINE Floats<Count> join_lanes(Floats<Count> values, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int i = 0; i < Count; ++i) values.at[i] = Join::of(values.at[i], shuffle_xor(values.at[i], distance));
  }
  return values;
}

template <int Count>
JK_INLINE Floats<Count> sum_over_lanes(Floats<Count> values, uint32_t lanes) {
  return join_lanes<Sum>(values, lanes);
}

// A block of one axis, whose size is a multiple of `kLanes` up to `kMostThreads`.
struct Block {
  enum { kMostThreads = 512, kGroups = kMostThreads / kLanes, kMostSums = 3, kScratch = 2 * kMostSums * kGroups };

  uint32_t number, member, size;
  Shared<float> scratch;  // of `kScratch` floats
  uint32_t half_in_use;   // sums use its two halves in turn, so that one barrier each is enough

  // All of its threads must call these.
  template <typename Join, int Count>
  JK_INLINE Floats<Count> join(Floats<Count> values) {
    static_assert(Count <= kMostSums, "too many sums at once");
    values = join_lanes<Join>(values, kLanes);
    half_in_use ^= 1;
    const Shared<float> by_group = scratch + half_in_use * kMostSums * kGroups;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (member % kLanes == 0) by_group[i * kGroups + member / kLanes] = values.at[i];
    }
    barrier();
    const uint32_t group = member % kGroups;
#pragma unroll
    for (int i = 0; i < Count; ++i) values.at[i] = group < size / kLanes ? by_group[i * kGroups + group] : Join::of_none();
    return join_lanes<Join>(values, kGroups);
  }

  template <int Count>
  JK_INLINE Floats<Count> sum(Floats<Count> values) {
    return join<Sum>(values);
  }
  JK_INLINE float sum(float mine) { return join<Sum>(Floats<1>{{mine}}).at[0]; }
  JK_INLINE float largest(float mine) { return join<Larger>(Floats<1>{{mine}}).at[0]; }
};

#ifndef __METAL_VERSION__
JK_INLINE Block this_block() {
  __shared__ float scratch[Block::kScratch];
  return {blockIdx.x, threadIdx.x, blockDim.x, scratch, 0};
}
#endif

}  // namespace jk
