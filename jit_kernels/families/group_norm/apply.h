// y = (x - mean) / deviation * weight + bias, and then SiLU if it is wanted: in fp32, and rounded once.
#pragma once

#include "groups.h"

struct Norms {
  jk::Global<const float> pools;  // (images, groups, 3)
  jk::Global<const void> weight, bias;
};

// One channel's. The mean is subtracted first, so that one far larger than the spread does no harm.
struct Norm {
  float mean, gain, bias;

  JK_INLINE float of(float x, bool silu) const {
    const float y = (x - mean) * gain + bias;
    return silu ? jk::quick_quotient(y, 1 + jk::exp_of(-y)) : y;
  }
};

JK_INLINE Norm norm_of(uint32_t image, uint32_t channel, float weight, float bias, Norms norms,
                       jk::Uniform<Groups> plan) {
  const Moments group = read_moments(norms.pools, int64_t(image) * plan.groups + jk::quotient(channel, plan.group_size));
  const float variance = jk::quick_quotient(group.squares, group.count);
  return {group.mean, weight * jk::rsqrt_of((variance < 0 ? 0.0f : variance) + plan.eps), bias};
}

JK_INLINE Norm norm_of(Run run, Norms norms, jk::Uniform<Groups> plan) {
  const float weight = plan.weighted ? jk::load_one(norms.weight, run.channel, plan.weight) : 1.0f;
  const float bias = plan.biased ? jk::load_one(norms.bias, run.channel, plan.bias) : 0.0f;
  return norm_of(run.image, run.channel, weight, bias, norms, plan);
}

template <typename Scalar>
JK_INLINE void apply_by_pixel(jk::Global<const Scalar> x, jk::Global<Scalar> y, Norms norms, jk::Uniform<Groups> plan,
                              uint32_t block, uint2 member, uint2 size) {
  const Run run = run_by_pixel(block, member.x, plan);
  x += jk::start(plan.x, run.place()), y += jk::start(plan.y, run.place());
  const jk::Floats<kPack> none = {};
  const jk::Floats<kPack> weights = plan.weighted ? jk::load<kPack>(norms.weight, run.channel, plan.weight) : none;
  const jk::Floats<kPack> biases = plan.biased ? jk::load<kPack>(norms.bias, run.channel, plan.bias) : none;
  Norm own[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    own[i] = norm_of(run.image, run.channel + i, plan.weighted ? weights.at[i] : 1.0f, biases.at[i], norms, plan);
  }

  for (uint32_t pixel = run.first + member.y; pixel < run.stop; pixel += kInFlight * size.y) {
    const Packs<Scalar> packs = fetch(x, plan.x.step, pixel, size.y, run);
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      jk::Floats<kPack> numbers = jk::widen(packs.at[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) numbers.at[i] = own[i].of(numbers.at[i], plan.silu);
      const uint32_t at = pixel + p * size.y;
      if (at < run.stop) jk::store(y + at * plan.y.step, jk::narrow<Scalar>(numbers));
    }
  }
}

template <typename Scalar>
JK_INLINE void apply_by_plane(jk::Global<const Scalar> x, jk::Global<Scalar> y, Norms norms, jk::Uniform<Groups> plan,
                              uint32_t block, uint32_t member, uint32_t size) {
  const Run run = run_by_plane(block, plan);
  const uint32_t stride = size * kPack;
  x += jk::start(plan.x, run.place()), y += jk::start(plan.y, run.place());
  const Norm norm = norm_of(run, norms, plan);
  for (uint32_t pixel = run.first + member * kPack; pixel < run.stop; pixel += kInFlight * stride) {
    const Packs<Scalar> packs = fetch(x, 1, pixel, stride, run);
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      jk::Floats<kPack> numbers = jk::widen(packs.at[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) numbers.at[i] = norm.of(numbers.at[i], plan.silu);
      if (pixel + p * stride < run.stop) jk::store(y + pixel + p * stride, jk::narrow<Scalar>(numbers));
    }
  }
}

JK_INLINE void apply_strided(jk::Global<const void> x, jk::Global<void> y, Norms norms, jk::Uniform<Groups> plan,
                             uint32_t block, uint32_t member, uint32_t size) {
  const Run run = run_by_plane(block, plan);
  const jk::Row<const void> from = jk::row(x, plan.x, run.place());
  const jk::Row<void> to = jk::row(y, plan.y, run.place());
  const Norm norm = norm_of(run, norms, plan);
  for (uint32_t pixel = run.first + member; pixel < run.stop; pixel += size) to.set(pixel, norm.of(from[pixel], plan.silu));
}
