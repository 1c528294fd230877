// The bias, repacked once a call in the order in which warps read it, so that every load is 16 bytes and coalesced.
//
// The packed bias is fp32 (orientation, head, row / 16, column / 8, lane, 4), and is padded to whole tiles. Its second
// orientation is transposed, for the backward's second pass, whose rows are keys.
#pragma once

#include "tile.h"

JK_CONSTANT float kLog2E = 1.4426950408889634f;  // scores are kept in base 2, for exp2
JK_CONSTANT int kBiasBlock = jk::kTileRows * 8;  // values in a block of 16 rows and 8 columns

struct PackBiasParams {
  int64_t head_stride, query_stride, key_stride;
  uint32_t heads, tokens, padded_tokens, has_bias;
  jk::Dtype dtype;
};

// One thread for each packed value. `block` is (16x8 block, head, orientation).
JK_INLINE void pack_bias_block(jk::Global<const void> bias, jk::Global<float> packed,
                               jk::Uniform<PackBiasParams> params, uint3 block, uint32_t tid) {
  const uint32_t across = params.padded_tokens / 8, lane = tid / 4;
  const uint32_t row = block.x / across * jk::kTileRows + jk::tile_row(lane, tid / 2 % 2);
  const uint32_t column = block.x % across * 8 + jk::tile_column(lane, tid % 2);
  float value = 0;
  if (column >= params.tokens) {
    value = -jk::infinity();  // which is all that keeps absent tokens out of the softmax
  } else if (row < params.tokens && params.has_bias) {
    const uint32_t query = block.z ? column : row, key = block.z ? row : column;
    const int64_t offset = block.y * params.head_stride + query * params.query_stride + key * params.key_stride;
    value = jk::load_one(bias, offset, params.dtype);
    if (value > -1e38f) value *= kLog2E;  // a mask of finfo.min must stay finite
  }
  const int64_t matrix = block.z * params.heads + block.y;
  packed[matrix * params.padded_tokens * params.padded_tokens + block.x * kBiasBlock + tid] = value;
}

// 16 rows of one packed matrix.
template <int Columns>
JK_INLINE jk::Accumulator<Columns> load_bias(jk::Global<const float> matrix, uint32_t padded_tokens, uint32_t first_row,
                                             uint32_t first_column, uint32_t lane) {
  const jk::Global<const float> first = matrix + (first_row * padded_tokens + first_column * jk::kTileRows + lane * 4);
  jk::Accumulator<Columns> bias;
#pragma unroll
  for (int block = 0; block < Columns / 8; ++block) {
    const jk::Floats<4> four = jk::widen(jk::load<4>(first + block * kBiasBlock));
#pragma unroll
    for (int i = 0; i < 4; ++i) bias.row[i / 2].at[2 * block + i % 2] = four.at[i];
  }
  return bias;
}
