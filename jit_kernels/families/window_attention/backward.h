// The backward. It recomputes the softmax from q and k, so the forward saves nothing of its own. With p the softmax,
//
//     dp = dout @ v.T        dscores = p * (dp - delta), where delta is the sum of p * dp along a row
//     dq = dscores @ k       dk = dscores.T @ q       dv = p.T @ dout
//
// A block takes each window twice: with queries as rows for dq, and with keys as rows for dk and dv. So nothing is
// transposed, and every gradient has one writer. The second pass finds its operands in the caches. A window of one tile
// needs no second pass: see backward_one_tile.h.
//
// What is summed over windows goes to rows of partial sums, one for each block or warp, for sum_partials.h to add up.
#pragma once

#include "common.h"

// What the first pass learns of a query.
struct RowStatistics {
  float max, inverse_sum, delta;
};
JK_CONSTANT int kStatistics = 3;

// A window's statistics, in shared or global memory, are (kStatistics, tokens).
template <typename Pointer>
JK_INLINE RowStatistics load_statistics(Pointer window, uint32_t tokens, uint32_t token) {
  return {window[token], window[tokens + token], window[2 * tokens + token]};
}

template <typename Pointer>
JK_INLINE void store_statistics(Pointer window, uint32_t tokens, uint32_t token, RowStatistics row) {
  window[token] = row.max, window[tokens + token] = row.inverse_sum, window[2 * tokens + token] = row.delta;
}

struct PartialSums {
  jk::Global<float> dbias;     // (groups, heads, tokens, tokens)
  jk::Global<float> dscales;   // (groups, warps, heads)
  jk::Global<float> dpadding;  // (groups, warps, 3, heads, head_dim), zeroed by the host
};

template <typename Head>
struct Backward {
  using Scalar = typename Head::Scalar;
  using Rows = typename Head::Rows;
  using Sums = typename Head::Sums;
  using Scores = typename Head::Scores;
  enum { kTokens = Head::kTokens };

  struct Queries {
    uint32_t tile;
    TokenPair tokens;
    typename Head::Normalised q;
    Rows dout;
    RowStatistics statistics[2];
  };

  Head head;
  jk::Global<const Scalar> dout;
  jk::Global<Scalar> dqkv;
  PartialSums partials;
  uint32_t group;

  JK_INLINE Rows load_dout(TokenPair tokens) const { return head.load(dout, 1, 0, tokens, false); }

  JK_INLINE_ON_GPU Queries load_queries(Window window, uint32_t tile) const {
    const TokenPair tokens = head.locate(window, tile);
    const Rows q = head.load(kQuery, tokens), gradient = load_dout(tokens);
    return {tile, tokens, head.normalise(q), gradient, {}};
  }

  // dp, or its transpose if `rows` are values.
  JK_INLINE_ON_GPU Scores dp(Rows rows) const {
    return jk::mma_transposed(Scores{}, rows, &head.staged->mixed, head.lane(), head.params.allow_tf32);
  }

  // Stages a tile of keys.
  JK_INLINE_ON_GPU Scores scores(Window window, Queries queries, uint32_t key_tile) const {
    const TokenPair keys = key_tile == queries.tile ? queries.tokens : head.locate(window, key_tile);
    const Rows k = head.load(kKey, keys), v = head.load(kValue, keys);
    const Scores bias = head.bias(kQuery, queries.tile, key_tile);
    head.stage(keys, head.normalise(k).rows, v);
    return head.scores(window, queries.tokens, queries.q.rows, bias);
  }

  JK_INLINE_ON_GPU Scores dscores(Queries queries, Scores exponentials, Scores dp) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowStatistics row = queries.statistics[r];
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        dp.row[r].at[i] = exponentials.row[r].at[i] * row.inverse_sum * (dp.row[r].at[i] - row.delta);
      }
    }
    return dp;
  }

  // For queries whose statistics are known.
  JK_INLINE_ON_GPU Scores recompute_dscores(Window window, Queries queries, uint32_t key_tile) const {
    Scores values = scores(window, queries, key_tile);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        values.row[r].at[i] = jk::fast_exp2(values.row[r].at[i] - queries.statistics[r].max);
      }
    }
    return dscores(queries, values, dp(queries.dout));
  }

  // Fills in the statistics, by one sweep over the keys. Returns dscores of the last tile, which stays staged.
  JK_INLINE_ON_GPU Scores find_statistics(Window window, jk::Local<Queries> queries) const {
    OnlineSoftmax softmax;
    PerRow delta = {};
    Scores exponentials, last_dp;
    uint32_t key_tile = 0;
    do {
      exponentials = scores(window, queries, key_tile);
      const PerRow rescale = softmax.update(exponentials);
      last_dp = dp(queries.dout);
      const PerRow dot = dot_rows(exponentials, last_dp);
#pragma unroll
      for (int r = 0; r < 2; ++r) delta.at[r] = jk::fma(delta.at[r], rescale.at[r], dot.at[r]);
    } while (++key_tile < head.params.tiles);
    const PerRow inverse_sum = softmax.inverse_sum();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      queries.statistics[r] = {softmax.row_max.at[r], inverse_sum.at[r], delta.at[r] * inverse_sum.at[r]};
    }
    return dscores(queries, exponentials, last_dp);
  }

  // From dscores @ k to dq, or from dscores.T @ q to dk: through the scale and the normalisation of `input`.
  JK_INLINE_ON_GPU Sums input_gradient(Sums sums, typename Head::Normalised input) const {
    if (head.params.cosine) {
      const Sums unit = jk::widen(input.rows);
      const PerRow along = dot_rows(sums, unit);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int i = 0; i < Head::kDim / 4; ++i) sums.row[r].at[i] -= along.at[r] * unit.row[r].at[i];
      }
    }
    return scale_rows(sums, {{head.scale * input.inverse_norm.at[0], head.scale * input.inverse_norm.at[1]}});
  }

  // Takes dscores @ k. Returns the lane's share of dscale: the sum of dscores * (q @ k.T) is that of q * (dscores @ k).
  JK_INLINE_ON_GPU float store_dq(TokenPair queries, typename Head::Normalised q, Sums sums) const {
    head.store(dqkv, 3, kQuery, queries, input_gradient(sums, q));
    if (!head.params.needs_dscales) return 0;
    const PerRow dot = dot_rows(sums, jk::widen(q.rows));
    return head.lane() % jk::kLanesPerRow == 0 ? dot.at[0] + dot.at[1] : 0;
  }

  // For keys or values. A padded query's output is dropped, so its dq is zero.
  JK_INLINE_ON_GPU void store_gradient(Window window, Part part, TokenPair keys, Sums gradient) const {
    head.store(dqkv, 3, part, keys, gradient);
    if (head.params.needs_dpadding && window.on_edge) add_to_dpadding(part, keys, gradient);
  }

  // The second pass, for one tile of keys.
  JK_INLINE_ON_GPU void key_gradients(Window window, uint32_t key_tile, jk::Shared<float> statistics) const {
    const uint32_t tiles = head.params.tiles;
    const TokenPair keys = head.locate(window, key_tile);
    const Rows raw_k = head.load(kKey, keys), v = head.load(kValue, keys);
    const auto k = head.normalise(raw_k);
    Sums dk = {}, dv = {};
    for (uint32_t query_tile = 0; query_tile < tiles; ++query_tile) {
      const TokenPair queries = query_tile == key_tile ? keys : head.locate(window, query_tile);
      const Rows q = head.load(kQuery, queries), gradient = load_dout(queries);
      const Scores bias = head.bias(kKey, key_tile, query_tile);
      head.stage(queries, head.normalise(q).rows, gradient);
      Scores p = head.scores(window, keys, k.rows, bias), ds = dp(v);
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const uint32_t token = query_tile * kTokens + jk::tile_column(head.lane(), i);
        const RowStatistics query = load_statistics(statistics, tiles * kTokens, token);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          p.row[r].at[i] = jk::fast_exp2(p.row[r].at[i] - query.max) * query.inverse_sum;
          ds.row[r].at[i] = p.row[r].at[i] * (ds.row[r].at[i] - query.delta);
        }
      }
      dv = head.mix(dv, p, &head.staged->mixed);
      dk = head.mix(dk, ds, &head.staged->scored);
    }
    store_gradient(window, kKey, keys, input_gradient(dk, k));
    store_gradient(window, kValue, keys, dv);
  }

  JK_INLINE uint64_t partial_row_of_warp() const { return uint64_t(group) * Head::kWarps + head.warp(); }

  JK_INLINE_ON_GPU void add_to_dpadding(Part part, TokenPair tokens, Sums gradient) const {
    const jk::Global<float> row = partials.dpadding + partial_row_of_warp() * 3 * head.width();
    const uint32_t own = jk::tile_row(head.lane(), 0);  // eight lanes get the same sums, and each keeps one of a pack
#pragma unroll
    for (int pack = 0; pack < Head::kDim / 4; pack += kPack) {
      float kept = 0;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        float sum = 0;
#pragma unroll
        for (int r = 0; r < 2; ++r) sum += tokens.row[r].pixel == kPadded ? gradient.row[r].at[pack + i] : 0;
#pragma unroll
        for (uint32_t step = jk::kLanesPerRow; step < jk::kLanes; step *= 2) sum += jk::shuffle_xor(sum, step);
        if (i == own) kept = sum;
      }
      if (head.channel(pack) < head.params.head_dim) row[head.offset(part, pack) + own] += kept;
    }
  }

  JK_INLINE void store_dscale(float lane_share) const {
    if (!head.params.needs_dscales) return;
    const float sum = jk::sum_over_lanes(jk::Floats<1>{{lane_share}}, jk::kLanes).at[0];
    if (head.lane() == 0) partials.dscales[partial_row_of_warp() * head.params.heads + head.index] = sum;
  }

  JK_INLINE void store_dbias(Scores dbias, uint32_t query_tile, uint32_t key_tile) const {
    const uint32_t tokens = head.params.geometry.tokens;
    const auto matrix = partials.dbias + (uint64_t(group) * head.params.heads + head.index) * tokens * tokens;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const uint32_t query = head.token(query_tile, r), key = key_tile * kTokens + jk::tile_column(head.lane(), i);
        if (query < tokens && key < tokens) matrix[query * tokens + key] = dbias.row[r].at[i];
      }
    }
  }

  // The statistics that `bias_gradient` reads are (windows, heads, kStatistics, tiles * kTokens).
  JK_INLINE uint64_t saved_offset(uint32_t window) const {
    return (uint64_t(window) * head.params.heads + head.index) * (kStatistics * head.params.tiles * kTokens);
  }
};

template <typename Head>
JK_INLINE Backward<Head> backward_of(Head head, jk::Global<const typename Head::Scalar> dout,
                                     jk::Global<typename Head::Scalar> dqkv, PartialSums partials, uint32_t group) {
  return {head, dout, dqkv, partials, group};
}

template <int Columns>
JK_INLINE jk::Accumulator<Columns> add(jk::Accumulator<Columns> a, jk::Accumulator<Columns> b) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) a.row[r].at[i] += b.row[r].at[i];
  }
  return a;
}

// For a window of several tiles, whose dbias does not fit in registers and is left to `bias_gradient`.
template <typename Head>
JK_INLINE void input_gradients(Backward<Head> backward, jk::Shared<float> statistics, jk::Global<float> saved) {
  const Head head = backward.head;
  jk::Uniform<AttentionParams> params = head.params;
  float dscale = 0;
  for (uint32_t index = backward.group; index < params.windows; index += params.groups) {
    const Window window = window_at(params.geometry, index);
    for (uint32_t query_tile = 0; query_tile < params.tiles; ++query_tile) {
      auto queries = backward.load_queries(window, query_tile);
      const auto last = backward.find_statistics(window, queries);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (head.lane() % jk::kLanesPerRow != 0) continue;
        const uint32_t tokens = params.tiles * Head::kTokens, token = head.token(query_tile, r);
        store_statistics(statistics, tokens, token, queries.statistics[r]);
        if (!params.needs_dbias) continue;
        store_statistics(saved + backward.saved_offset(index), tokens, token, queries.statistics[r]);
      }
      auto dq = head.mix({}, last, &head.staged->scored);
      for (uint32_t key_tile = 0; key_tile + 1 < params.tiles; ++key_tile) {
        dq = head.mix(dq, backward.recompute_dscores(window, queries, key_tile), &head.staged->scored);
      }
      dscale += backward.store_dq(queries.tokens, queries.q, dq);
    }
    for (uint32_t key_tile = 0; key_tile < params.tiles; ++key_tile) {
      backward.key_gradients(window, key_tile, statistics);
    }
  }
  backward.store_dscale(dscale);
}

// One tile of dbias, summed over the block's windows.
template <typename Head>
JK_INLINE void bias_gradient(Backward<Head> backward, jk::Global<const float> saved, uint32_t tile_pair) {
  jk::Uniform<AttentionParams> params = backward.head.params;
  const uint32_t query_tile = tile_pair / params.tiles, key_tile = tile_pair % params.tiles;
  typename Head::Scores dbias = {};
  for (uint32_t index = backward.group; index < params.windows; index += params.groups) {
    const Window window = window_at(params.geometry, index);
    auto queries = backward.load_queries(window, query_tile);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t tokens = params.tiles * Head::kTokens, token = backward.head.token(query_tile, r);
      queries.statistics[r] = load_statistics(saved + backward.saved_offset(index), tokens, token);
    }
    dbias = add(dbias, backward.recompute_dscores(window, queries, key_tile));
  }
  backward.store_dbias(dbias, query_tile, key_tile);
}
