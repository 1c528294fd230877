// The threads that share one row, and sums over them.
#pragma once

#include "floats.h"

namespace jk {

// A block of (size, count) threads is `count` teams. A size is a power of two up to 32, or a multiple of 32,
// and a block is a multiple of 32 threads. All of a block's threads must take part in every sum.
struct Team {
  uint32_t lane, index, size, count;

  JK_INLINE uint32_t member() const { return index * size + lane; }
};

// Over each aligned group of `lanes` threads, up to 32. The order is fixed, and all of them get the same bits.
template <int Count>
JK_INLINE Floats<Count> sum_over_lanes(Floats<Count> sums, uint32_t lanes) {
#pragma unroll
  for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums.at[i] += shuffle_xor(sums.at[i], distance);
  }
  return sums;
}

// Sums over a team of any size, of up to four numbers at a time.
struct TeamSums {
  enum { kMost = 4, kScratch = 2 * kMost * kLanes };

  Team team;
  Shared<float> scratch;  // of `kScratch` floats
  uint32_t half_in_use;   // sums use its two halves in turn, so that one barrier each is enough

  template <int Count>
  JK_INLINE Floats<Count> of(Floats<Count> sums) {
    static_assert(Count <= kMost, "too many sums at once");
    sums = sum_over_lanes(sums, team.size);
    if (team.size <= kLanes) return sums;

    half_in_use ^= 1;
    const uint32_t groups = team.size / kLanes, lane = team.lane % kLanes;
    const Shared<float> ours = scratch + half_in_use * kMost * kLanes + team.index * groups;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (lane == 0) ours[i * kLanes + team.lane / kLanes] = sums.at[i];
    }
    barrier();
#pragma unroll
    for (int i = 0; i < Count; ++i) sums.at[i] = lane < groups ? ours[i * kLanes + lane] : 0.0f;
    return sum_over_lanes(sums, kLanes);
  }
};

#ifdef __METAL_VERSION__
JK_INLINE Team team_of(uint2 member, uint2 size) { return {member.x, member.y, size.x, size.y}; }
#else
JK_INLINE Team this_team() { return {threadIdx.x, threadIdx.y, blockDim.x, blockDim.y}; }
#endif

}  // namespace jk
