// Stands in for a schedule's kernel. It reads its ranges, passes the time, reads them again, and writes bytes that
// depend on all that it read. So a kernel that runs too early, or beside one that it conflicts with, changes the output.
#pragma once

#include "portable.h"

JK_CONSTANT uint32_t kThreads = 256, kSlots = 8;

struct Span {
  uint32_t slot, start, length, stride, count;
};

struct Job {
  uint32_t number;
  uint32_t first_read, first_write, stop;  // among the spans
  uint32_t ticks;
};

// Metal tracks what is bound, and takes a `const` binding for a read.
struct Slots {
  jk::Global<const uint8_t> read[kSlots];
  jk::Global<uint8_t> written[kSlots];
};

JK_INLINE uint32_t mixed(uint32_t word) {
  word = (word ^ (word >> 15)) * 0x2c1b3c6du;
  word = (word ^ (word >> 12)) * 0x297a2d39u;
  return word ^ (word >> 15);
}

JK_INLINE uint32_t place_in(Span span, uint32_t byte) {
  return span.start + byte / span.length * span.stride + byte % span.length;
}

// This thread's part of a sum, whose order therefore does not matter.
JK_INLINE uint32_t digest_of(Slots slots, jk::Global<const Span> spans, Job job, uint32_t member) {
  uint32_t digest = 0;
  for (uint32_t index = job.first_read; index < job.first_write; ++index) {
    const Span span = spans[index];
    for (uint32_t byte = member; byte < span.length * span.count; byte += kThreads) {
      const uint32_t place = place_in(span, byte);
      digest += mixed(place * 256 + slots.read[span.slot][place]);
    }
  }
  return digest;
}

JK_INLINE void finish(Slots slots, jk::Global<const Span> spans, jk::Global<uint32_t> digests, Job job, uint32_t member,
                      uint32_t own, jk::Shared<uint32_t> sums) {
  sums[member] = own;
  for (uint32_t half_way = kThreads / 2; half_way > 0; half_way /= 2) {
    jk::barrier();
    if (member < half_way) sums[member] += sums[member + half_way];
  }
  jk::barrier();
  if (member == 0) digests[job.number] = sums[0];
  const uint32_t seed = mixed(sums[0] + job.number + 1);
  for (uint32_t index = job.first_write; index < job.stop; ++index) {
    const Span span = spans[index];
    for (uint32_t byte = member; byte < span.length * span.count; byte += kThreads) {
      const uint32_t place = place_in(span, byte);
      slots.written[span.slot][place] = uint8_t(mixed(seed + place));
    }
  }
}
