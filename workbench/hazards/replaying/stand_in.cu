#include "stand_in.h"

// Blocks after the first only pass the time. They are there to take up a share of the card.
__global__ void __launch_bounds__(kThreads, 8)
    stand_in(const uint8_t* r0, const uint8_t* r1, const uint8_t* r2, const uint8_t* r3,
             const uint8_t* r4, const uint8_t* r5, const uint8_t* r6, const uint8_t* r7,
             uint8_t* w0, uint8_t* w1, uint8_t* w2, uint8_t* w3,
             uint8_t* w4, uint8_t* w5, uint8_t* w6, uint8_t* w7,
             const Span* spans, uint32_t* digests, const Job job) {
  __shared__ uint32_t sums[kThreads];
  const Slots slots = {{r0, r1, r2, r3, r4, r5, r6, r7}, {w0, w1, w2, w3, w4, w5, w6, w7}};
  const long long began = clock64();
  const uint32_t early = blockIdx.x == 0 ? digest_of(slots, spans, job, threadIdx.x) : 0;
  while (threadIdx.x == 0 && clock64() - began < job.ticks) {
  }
  jk::barrier();
  if (blockIdx.x > 0) return;
  finish(slots, spans, digests, job, threadIdx.x, early + digest_of(slots, spans, job, threadIdx.x), sums);
}
