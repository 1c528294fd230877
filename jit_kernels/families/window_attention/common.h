// What the forward and the backward share: loading tokens, their scores, and the online softmax.
//
// A block works on one head, and on one of `groups` sets of windows. It cuts a window into tiles of `Tokens` tokens. Each warp
// keeps 16 tokens of one tile in registers, as rows, and multiplies them by a whole tile in shared memory.
//
// A lane loads eight adjacent channels, and treats them as its eight columns of a fragment, which are not adjacent.
// That permutes the channels of all operands alike, so no dot product changes, and results come out ready to be stored.
#pragma once

#include "bias.h"
#include "geometry.h"
#include "reduce.h"
#include "tile.h"

JK_CONSTANT int kMaxTokens = 576;
JK_CONSTANT int kMaxThreads = 128;  // a warp for each 16 tokens of a tile
JK_CONSTANT int kPack = 8;          // channels in one access
JK_CONSTANT float kMinSquaredNorm = 1e-24f;  // F.normalize divides by at least 1e-12

struct AttentionParams {
  Geometry geometry;
  uint32_t windows, groups, windows_per_block, tiles, heads;
  uint32_t head_dim;  // a multiple of `kPack`; zeros fill it up to the kernel's `Dim`
  float scale;
  float masked_score;  // in base 2
  jk::Dtype head_scales_dtype;
  uint32_t has_head_scales, has_padding, cosine, allow_tf32;
  uint32_t needs_dbias, needs_dscales, needs_dpadding;
};

JK_INLINE float head_scale(jk::Global<const void> head_scales, jk::Uniform<AttentionParams> params, uint32_t head) {
  return params.has_head_scales ? jk::load_one(head_scales, head, params.head_scales_dtype) : params.scale;
}

enum Part { kQuery, kKey, kValue };

// One value for each of a lane's two rows.
using PerRow = jk::Floats<2>;

struct TokenPair {
  Token row[2];
};

// The tile that the warps multiply by: keys and values, or in the backward also queries and their output gradients.
template <typename Scalar, int Dim, int Tokens>
struct Staged {
  jk::SharedTile<Scalar, Tokens, Dim> scored, mixed;
  alignas(8) uint32_t regions[Tokens];
};

template <int Columns>
JK_INLINE jk::Accumulator<Columns> scale_rows(jk::Accumulator<Columns> values, PerRow factor) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) values.row[r].at[i] *= factor.at[r];
  }
  return values;
}

template <int Columns>
JK_INLINE_ON_GPU PerRow dot_rows(jk::Accumulator<Columns> a, jk::Accumulator<Columns> b) {
  PerRow dot = {};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) dot.at[r] = jk::fma(a.row[r].at[i], b.row[r].at[i], dot.at[r]);
  }
  return jk::sum_over_lanes(dot, jk::kLanesPerRow);
}

// A softmax over rows that arrive a tile at a time.
struct OnlineSoftmax {
  PerRow row_max = {{-3.40282347e38f, -3.40282347e38f}};  // finite, in case a whole tile is -inf
  PerRow lane_sum = {};

  // Turns `scores` into exponentials. Returns the factor that brings sums over earlier tiles to the new maximum.
  template <int Columns>
  JK_INLINE_ON_GPU PerRow update(jk::Local<jk::Accumulator<Columns>> scores) {
    PerRow new_max = row_max, rescale;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) new_max.at[r] = jk::fmax(new_max.at[r], scores.row[r].at[i]);
    }
    new_max = jk::reduce_over_lanes<jk::MaxOp>(new_max, jk::kLanesPerRow);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rescale.at[r] = jk::fast_exp2(row_max.at[r] - new_max.at[r]);
      lane_sum.at[r] *= rescale.at[r];
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        scores.row[r].at[i] = jk::fast_exp2(scores.row[r].at[i] - new_max.at[r]);
        lane_sum.at[r] += scores.row[r].at[i];
      }
    }
    row_max = new_max;
    return rescale;
  }

  JK_INLINE PerRow inverse_sum() const {
    const PerRow sum = jk::sum_over_lanes(lane_sum, jk::kLanesPerRow);
    return {{jk::fast_divide(1, sum.at[0]), jk::fast_divide(1, sum.at[1])}};
  }
};

// One thread's view of its head.
template <typename Element, int Dim, int Tokens>
struct Head {
  using Scalar = Element;
  using Rows = jk::Fragment<Scalar, Dim>;
  using Sums = jk::Accumulator<Dim>;
  using Scores = jk::Accumulator<Tokens>;
  enum { kDim = Dim, kTokens = Tokens, kWarps = Tokens / jk::kTileRows };

  // Queries or keys. With `cosine`, they have been scaled to unit length by `inverse_norm`.
  struct Normalised {
    Rows rows;
    PerRow inverse_norm;
  };

  jk::Global<const Scalar> qkv, padding;  // (pixels, 3, heads, head_dim), and one such pixel
  jk::Global<const float> packed_bias;
  float scale;
  jk::Uniform<AttentionParams> params;
  jk::Shared<Staged<Scalar, Dim, Tokens>> staged;
  uint32_t index, tid;

  JK_INLINE uint32_t lane() const { return tid % jk::kLanes; }
  JK_INLINE uint32_t warp() const { return tid / jk::kLanes; }
  JK_INLINE uint32_t width() const { return params.heads * params.head_dim; }

  // Within the window: the first of the warp's 16 tokens, and each of the lane's two.
  JK_INLINE uint32_t first_token(uint32_t tile) const { return tile * Tokens + warp() * jk::kTileRows; }
  JK_INLINE uint32_t token(uint32_t tile, int r) const { return first_token(tile) + jk::tile_row(lane(), r); }

  // Neighbouring lanes hold the same two tokens, so each finds one of them.
  JK_INLINE_ON_GPU TokenPair locate(Window window, uint32_t tile) const {
    const Token own = token_at(params.geometry, window, token(tile, lane() % 2));
    const uint32_t even = lane() & ~1u, odd = lane() | 1;
    return {{{jk::shuffle(own.pixel, even), jk::shuffle(own.region, even)},
             {jk::shuffle(own.pixel, odd), jk::shuffle(own.region, odd)}}};
  }

  // Within the head: the first of the `kPack` channels that a lane holds from `at[i]` on.
  JK_INLINE uint32_t channel(int i) const { return i * jk::kLanesPerRow + lane() % jk::kLanesPerRow * kPack; }

  // From a (pixels, parts, heads, head_dim) map. Tokens that are no pixel are zeros, unless `with_padding`. Every lane
  // loads something: predicated loads would cost a tenth more instructions, in moves and in addresses.
  JK_INLINE_ON_GPU Rows load(jk::Global<const Scalar> map, uint32_t parts, uint32_t part, TokenPair tokens,
                             bool with_padding) const {
    constexpr int kPerWord = 4 / sizeof(Scalar);
    Rows rows;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Token token = tokens.row[r];
      const bool exists = token.is_pixel() || (with_padding && token.pixel == kPadded);
      const auto pixel = token.is_pixel() ? map + uint64_t(token.pixel) * (parts * width()) : padding;
#pragma unroll
      for (int i = 0; i < Dim / 4; i += kPack) {
        const auto pack = jk::load<kPack>(pixel + offset(part, i));
        const bool is_kept = exists && channel(i) < params.head_dim;
#pragma unroll
        for (int w = 0; w < kPack / kPerWord; ++w) rows.row[r].at[i / kPerWord + w] = is_kept ? pack.at[w] : 0;
      }
    }
    return rows;
  }

  JK_INLINE Rows load(Part part, TokenPair tokens) const { return load(qkv, 3, part, tokens, params.has_padding); }

  // To a map like `load`'s. Tokens that are no pixel are dropped.
  JK_INLINE_ON_GPU void store(jk::Global<Scalar> map, uint32_t parts, uint32_t part, TokenPair tokens,
                              Sums sums) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < Dim / 4; i += kPack) {
        jk::Floats<kPack> pack;
#pragma unroll
        for (int j = 0; j < kPack; ++j) pack.at[j] = sums.row[r].at[i + j];
        if (!tokens.row[r].is_pixel() || channel(i) >= params.head_dim) continue;
        jk::store(map + uint64_t(tokens.row[r].pixel) * (parts * width()) + offset(part, i), jk::narrow<Scalar>(pack));
      }
    }
  }

  // Within a pixel. A channel past the head's last stands for its first.
  JK_INLINE uint32_t offset(uint32_t part, int i) const {
    return part * width() + index * params.head_dim + (channel(i) < params.head_dim ? channel(i) : 0);
  }

  JK_INLINE_ON_GPU Normalised normalise(Rows rows) const {
    if (!params.cosine) return {rows, {{1, 1}}};
    const Sums wide = jk::widen(rows);
    PerRow inverse_norm = dot_rows(wide, wide);
#pragma unroll
    for (int r = 0; r < 2; ++r) inverse_norm.at[r] = jk::rsqrt_of(jk::fmax(inverse_norm.at[r], kMinSquaredNorm));
    return {jk::narrow<Scalar>(scale_rows(wide, inverse_norm)), inverse_norm};
  }

  // Replaces the tile in shared memory. Every thread of the block must call it.
  JK_INLINE_ON_GPU void stage(TokenPair tokens, Rows scored, Rows mixed) const {
    jk::barrier();
    jk::store(&staged->scored, first_token(0), scored, lane());
    jk::store(&staged->mixed, first_token(0), mixed, lane());
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (lane() % jk::kLanesPerRow == 0) staged->regions[token(0, r)] = tokens.row[r].region;
    }
    jk::barrier();
  }

  // Load it before staging the tile, so that it arrives with the tokens. That is a tenth of the forward's time.
  JK_INLINE_ON_GPU Scores bias(Part row_part, uint32_t row_tile, uint32_t column_tile) const {
    const uint32_t padded = params.tiles * Tokens;
    const uint64_t matrix = (row_part == kKey ? params.heads : 0) + index;
    return load_bias<Tokens>(packed_bias + matrix * (padded * padded), padded, first_token(row_tile),
                             column_tile * Tokens, lane());
  }

  // Of `rows` with the staged tile: in base 2, with the bias and the mask.
  JK_INLINE_ON_GPU Scores scores(Window window, TokenPair tokens, Rows rows, Scores bias) const {
    Scores result = jk::mma_transposed(Scores{}, rows, &staged->scored, lane(), params.allow_tf32);
    const float factor = scale * kLog2E;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        result.row[r].at[i] = jk::fma(result.row[r].at[i], factor, bias.row[r].at[i]);
      }
    }
    if (!window.on_edge) return result;
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      const uint32_t region = staged->regions[jk::tile_column(lane(), i)];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (tokens.row[r].region != region) result.row[r].at[i] += params.masked_score;
      }
    }
    return result;
  }

  // sums + weights @ tile, with the weights rounded to `Scalar`.
  JK_INLINE_ON_GPU Sums mix(Sums sums, Scores weights, jk::Shared<jk::SharedTile<Scalar, Tokens, Dim>> tile) const {
    return jk::mma(sums, jk::narrow<Scalar>(weights), tile, lane(), params.allow_tf32);
  }
};
