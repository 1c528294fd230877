// The first pass leaves the moments of each block's part of a group, as (images, groups, parts, 3). `pool` joins them.
#pragma once

#include "groups.h"

JK_INLINE Moments pooled(Moments mine, jk::Local<jk::Block> block, float origin) {
  const jk::Floats<2> sums = block.sum(jk::Floats<2>{{mine.count, mine.count * (mine.mean - origin)}});
  const float mean = origin + sums.at[1] / sums.at[0];
  return {sums.at[0], mean, block.sum(mine.squares + mine.count * (mine.mean - mean) * (mine.mean - mean))};
}

// A block to a group. The spread between the parts' means counts, as well as that within each.
JK_INLINE void pool_parts(jk::Global<const float> partials, jk::Global<float> pools, uint32_t parts, jk::Block block) {
  const int64_t first = int64_t(block.number) * parts;
  const float origin = read_moments(partials, first).mean;
  jk::Floats<2> sums = {};
  for (uint32_t i = block.member; i < parts; i += block.size) {
    const Moments part = read_moments(partials, first + i);
    sums.at[0] += part.count, sums.at[1] += part.count * (part.mean - origin);
  }
  sums = block.sum(sums);
  const float mean = origin + sums.at[1] / sums.at[0];
  float squares = 0;
  for (uint32_t i = block.member; i < parts; i += block.size) {
    const Moments part = read_moments(partials, first + i);
    squares += part.squares + part.count * (part.mean - mean) * (part.mean - mean);
  }
  squares = block.sum(squares);
  if (block.member == 0) write_moments(pools, block.number, {sums.at[0], mean, squares});
}

// Of `parts` in shared memory, that share `count` numbers as evenly as they can, with the longer ones first.
JK_INLINE Moments joined(jk::Shared<float> means, jk::Shared<float> squares, uint32_t stride, uint32_t parts,
                         uint32_t count) {
  const uint32_t each = count / parts, longer = count % parts;
  float shift = 0;
  for (uint32_t i = 0; i < parts; ++i) shift += (each + (i < longer)) * (means[i * stride] - means[0]);
  Moments all = {float(count), means[0] + shift / count, 0};
  for (uint32_t i = 0; i < parts; ++i) {
    const float apart = means[i * stride] - all.mean;
    all.squares += squares[i * stride] + (each + (i < longer)) * apart * apart;
  }
  return all;
}

// It can first finish a convolution's result in place, by adding a bias and a residual that is laid out as `y`. That
// saves two passes. `scratch` holds `2 * kThreads * kPack` floats.
template <typename Scalar>
JK_INLINE void measure_by_pixel(jk::Global<Scalar> x, jk::Global<const void> bias, jk::Global<const Scalar> residual,
                                jk::Global<float> partials, jk::Uniform<Groups> plan, uint32_t block, uint2 member,
                                uint2 size, jk::Shared<float> scratch) {
  const Run run = run_by_pixel(block, member.x, plan);
  x += jk::start(plan.x, run.place()), residual += jk::start(plan.y, run.place());
  const jk::Floats<kPack> biases = plan.biased ? jk::load<kPack>(bias, run.channel, plan.bias) : jk::Floats<kPack>{};
  Tally tallies[kPack] = {};
  float count = 0;

  for (uint32_t pixel = run.first + member.y; pixel < run.stop; pixel += kInFlight * size.y) {
    const Packs<Scalar> packs = fetch<Scalar>(x, plan.x.step, pixel, size.y, run);
    const Packs<Scalar> extra = plan.residual ? fetch(residual, plan.y.step, pixel, size.y, run) : Packs<Scalar>{};
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      if (pixel + p * size.y >= run.stop) continue;
      jk::Floats<kPack> numbers = jk::widen(packs.at[p]);
      if (plan.biased) {
        const jk::Floats<kPack> more = jk::widen(extra.at[p]);
#pragma unroll
        for (int i = 0; i < kPack; ++i) numbers.at[i] += biases.at[i] + more.at[i];
        const jk::Words<Scalar, kPack> finished = jk::narrow<Scalar>(numbers);
        jk::store(x + (pixel + p * size.y) * plan.x.step, finished);
        numbers = jk::widen(finished);
      }
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (p == 0 && count == 0) tallies[i].origin = numbers.at[i];
        tallies[i].add(numbers.at[i]);
      }
      ++count;
    }
  }
  if (!plan.measured) return;

  const uint32_t channels = plan.channels.value, group_size = plan.group_size.value;
  const jk::Shared<float> means = scratch, squares = scratch + kThreads * kPack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Moments moments = tallies[i].moments(count);
    means[member.y * channels + run.channel + i] = moments.mean;
    squares[member.y * channels + run.channel + i] = moments.squares;
  }
  jk::barrier();
  // Each channel's rows are joined into its first, and then each group's channels. Rows took pixels in turn, so the
  // first few may have one more than the others.
  const uint32_t pixels = run.stop - run.first, threads = size.x * size.y, me = member.y * size.x + member.x;
  for (uint32_t channel = me; channel < channels; channel += threads) {
    const Moments all = joined(means + channel, squares + channel, channels, size.y, pixels);
    means[channel] = all.mean, squares[channel] = all.squares;
  }
  jk::barrier();
  for (uint32_t group = me; group < plan.groups; group += threads) {
    const uint32_t first = group * group_size;
    const int64_t part = (int64_t(run.image) * plan.groups + group) * plan.runs.value + run.number;
    write_moments(partials, part, joined(means + first, squares + first, 1, group_size, pixels * group_size));
  }
}

// A group's channels are neighbours, so its parts are those of neighbouring blocks.
template <typename Scalar>
JK_INLINE void measure_by_plane(jk::Global<const Scalar> x, jk::Global<float> partials, jk::Uniform<Groups> plan,
                                jk::Block block) {
  const Run run = run_by_plane(block.number, plan);
  const uint32_t stride = block.size * kPack;
  x += jk::start(plan.x, run.place());
  const float origin = jk::widen(jk::load<kPack>(x + run.first)).at[0];
  Tally tally = {};
  float count = 0;
  for (uint32_t pixel = run.first + block.member * kPack; pixel < run.stop; pixel += kInFlight * stride) {
    const Packs<Scalar> packs = fetch(x, 1, pixel, stride, run);
#pragma unroll
    for (int p = 0; p < kInFlight; ++p) {
      if (pixel + p * stride >= run.stop) continue;
      const jk::Floats<kPack> numbers = jk::widen(packs.at[p]);
      if (p == 0 && count == 0) tally.origin = numbers.at[0];
#pragma unroll
      for (int i = 0; i < kPack; ++i) tally.add(numbers.at[i]);
      count += kPack;
    }
  }
  const Moments moments = pooled(tally.moments(count), block, origin);
  if (block.member == 0) write_moments(partials, block.number, moments);
}

JK_INLINE void measure_strided(jk::Global<const void> x, jk::Global<float> partials, jk::Uniform<Groups> plan,
                               jk::Block block) {
  const Run run = run_by_plane(block.number, plan);
  const jk::Row<const void> plane = jk::row(x, plan.x, run.place());
  Tally tally = {};
  float count = 0;
  for (uint32_t pixel = run.first + block.member; pixel < run.stop; pixel += block.size, ++count) {
    if (count == 0) tally.origin = plane[pixel];
    tally.add(plane[pixel]);
  }
  const Moments moments = pooled(tally.moments(count), block, plane[run.first]);
  if (block.member == 0) write_moments(partials, block.number, moments);
}
