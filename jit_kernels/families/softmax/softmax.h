// Results may be written over the scores, if they are fp32: a thread reads each of its packs before it writes it.
#pragma once

#include "scores.h"

JK_CONSTANT int kHeld = 3;  // packs that a thread keeps in registers

JK_INLINE float largest_of(jk::Floats<kPack> pack, float largest) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) largest = jk::larger(largest, pack.at[i]);
  return largest;
}

// Returns their sum.
JK_INLINE float write_weights(jk::Global<void> weights, int64_t at, jk::Dtype dtype, jk::Floats<kPack> pack) {
  jk::store(weights, at, dtype, pack);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += pack.at[i];
  return sum;
}

// weights = exp(logits - largest), and each row's largest logit and sum of weights. The caller divides by that sum
// after the second product. So the largest weight is exactly 1, and tiles of one row can be merged.
//
// 4 bytes in and 2 out for each score. A row's first 12288 keys are read once; any more, twice.
template <bool Packed>
JK_INLINE void softmax_forward(jk::Global<const float> products, jk::Global<const void> mask, jk::Global<void> weights,
                               jk::Global<float> statistics, jk::Uniform<Tile> tile, jk::Block block) {
  const Scores<Packed> scores = scores_of<Packed>(block.number, products, mask, tile);
  const uint32_t first = block.member * kPack, stride = block.size * kPack, rest = first + kHeld * stride;
  jk::Floats<kPack> held[kHeld];
#pragma unroll
  for (int p = 0; p < kHeld; ++p) held[p] = scores.fetch(first + p * stride);

  float largest = -jk::infinity();
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    held[p] = scores.logits(held[p], first + p * stride, tile);
    largest = largest_of(held[p], largest);
  }
  for (uint32_t column = rest; column < scores.visible; column += stride) {
    largest = largest_of(scores.logits(scores.fetch(column), column, tile), largest);
  }
  largest = block.largest(largest);

  float sum = 0;
#pragma unroll
  for (int p = 0; p < kHeld; ++p) {
    const uint32_t column = first + p * stride;
    if (column >= tile.keys) continue;
    sum += write_weights(weights, scores.first + column, tile.dtype, exponentials(held[p], largest));
  }
  for (uint32_t column = rest; column < tile.keys; column += stride) {
    const jk::Floats<kPack> logits = scores.logits(scores.fetch(column), column, tile);
    sum += write_weights(weights, scores.first + column, tile.dtype, exponentials(logits, largest));
  }
  sum = block.sum(sum);
  if (block.member == 0) statistics[block.number] = largest, statistics[int64_t(tile.all_rows) + block.number] = sum;
}

// weights = exp(logits - largest) / sum, and dlogits = weights * (dweights - offset). Those three statistics are
// of the whole row, of which this tile may be a part.
template <bool Packed>
JK_INLINE void softmax_backward(jk::Global<const float> products, jk::Global<const void> mask,
                                jk::Global<const float> dweights, jk::Global<const float> statistics,
                                jk::Global<void> weights, jk::Global<void> dlogits, jk::Uniform<Tile> tile,
                                jk::Block block) {
  const Scores<Packed> scores = scores_of<Packed>(block.number, products, mask, tile);
  const int64_t all_rows = tile.all_rows;
  const float largest = statistics[block.number], share = 1 / statistics[all_rows + block.number];
  const float offset = statistics[2 * all_rows + block.number];

  for (uint32_t column = block.member * kPack; column < tile.keys; column += block.size * kPack) {
    const int64_t at = scores.first + column;
    jk::Floats<kPack> pack = scores.fetch(column), slopes = jk::widen(jk::load<kPack>(dweights + at));
    pack = exponentials(scores.logits(pack, column, tile), largest);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      pack.at[i] *= share;
      slopes.at[i] = column + i < scores.visible ? pack.at[i] * (slopes.at[i] - offset) : 0.0f;
    }
    jk::store(weights, at, tile.dtype, pack);
    jk::store(dlogits, at, tile.dtype, slopes);
  }
}
