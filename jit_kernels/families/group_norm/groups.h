// What the GroupNorm kernels share. Each pass comes in three kinds:
//
//   by pixel   channels last. A thread keeps to one pack of channels, and a block takes a run of pixels.
//   by plane   each channel's pixels lie together. A block takes a run of one channel's.
//   generic    as by plane, for any strides, a number at a time.
#pragma once

#include "divisor.h"
#include "rows.h"
#include "sums.h"

JK_CONSTANT int kPack = 8, kThreads = 256;
JK_CONSTANT int kInFlight = 4;  // packs that a thread asks for at once

struct Groups {
  jk::Layout x, y;  // a place is (0, image, channel), and the step is from pixel to pixel
  jk::Divisor<uint32_t> runs, channels, group_size;
  uint32_t pixels, run, groups;  // `run` pixels to a block
  uint32_t weighted, biased, residual, silu, measured;
  jk::Dtype weight, bias;
  float eps;
};

// Of some numbers: how many, their mean, and their squared deviations from it. Unlike sums of squares, these can be
// pooled without cancellation.
struct Moments {
  float count, mean, squares;
};

JK_INLINE void write_moments(jk::Global<float> to, int64_t index, Moments moments) {
  to[3 * index] = moments.count, to[3 * index + 1] = moments.mean, to[3 * index + 2] = moments.squares;
}

JK_INLINE Moments read_moments(jk::Global<const float> from, int64_t index) {
  return {from[3 * index], from[3 * index + 1], from[3 * index + 2]};
}

// One thread's few numbers, measured from the first of them.
struct Tally {
  float origin, sum, squares;

  JK_INLINE void add(float x) { sum += x - origin, squares += (x - origin) * (x - origin); }
  JK_INLINE Moments moments(float count) const {
    const float shift = count > 0 ? sum / count : 0.0f;
    return {count, origin + shift, squares - sum * shift};
  }
};

struct Run {
  uint32_t image, channel, number;  // by pixel, `channel` is the thread's first
  uint32_t first, stop;

  JK_INLINE jk::Place place() const { return {0, image, channel}; }
};

JK_INLINE Run run_of(uint32_t number, uint32_t image, uint32_t channel, jk::Uniform<Groups> plan) {
  const uint32_t first = number * plan.run;
  return {image, channel, number, first, plan.pixels - first < plan.run ? plan.pixels : first + plan.run};
}

JK_INLINE Run run_by_pixel(uint32_t block, uint32_t lane, jk::Uniform<Groups> plan) {
  const uint32_t number = jk::take_digit(block, plan.runs);
  return run_of(number, block, lane * kPack, plan);
}

JK_INLINE Run run_by_plane(uint32_t block, jk::Uniform<Groups> plan) {
  const uint32_t number = jk::take_digit(block, plan.runs), channel = jk::take_digit(block, plan.channels);
  return run_of(number, block, channel, plan);
}

template <typename Scalar>
struct Packs {
  jk::Words<Scalar, kPack> at[kInFlight];
};

// At `pixel` and every `stride` after it. Past the end of the run it reads the first again, to be ignored.
template <typename Scalar>
JK_INLINE Packs<Scalar> fetch(jk::Global<const Scalar> from, int64_t step, uint32_t pixel, uint32_t stride, Run run) {
  Packs<Scalar> packs;
#pragma unroll
  for (int p = 0; p < kInFlight; ++p) {
    packs.at[p] = jk::load<kPack>(from + (pixel + p * stride < run.stop ? pixel + p * stride : pixel) * step);
  }
  return packs;
}
