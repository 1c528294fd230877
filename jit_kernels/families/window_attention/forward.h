// The forward: one tile of queries against each tile of keys in turn. With one tile a window, as for Swin's 7x7, it
// reads q, k and v once and writes the result once.
#pragma once

#include "common.h"

// `OneTile` only lets the compiler drop the loop and the rescaling.
template <bool OneTile, typename Head>
JK_INLINE void attend(Head head, jk::Global<typename Head::Scalar> out, uint32_t tile, uint32_t group) {
  jk::Uniform<AttentionParams> params = head.params;
  const uint32_t query_tile = OneTile ? 0 : tile, tiles = OneTile ? 1 : params.tiles;
  // From the last window to the first: the matmul before has left its last rows in L2, and the next wants the first.
  const uint32_t first = group * params.windows_per_block;
  for (uint32_t index = first; index < first + params.windows_per_block && index < params.windows; ++index) {
    const Window window = window_at(params.geometry, params.windows - 1 - index);
    const TokenPair queries = head.locate(window, query_tile);
    auto q = head.load(kQuery, queries);
    OnlineSoftmax softmax;
    typename Head::Sums sums = {};
    for (uint32_t key_tile = 0; key_tile < tiles; ++key_tile) {
      const TokenPair keys = key_tile == query_tile ? queries : head.locate(window, key_tile);
      const auto k = head.load(kKey, keys), v = head.load(kValue, keys);
      const auto bias = head.bias(kQuery, query_tile, key_tile);
      if (key_tile == 0) q = head.normalise(q).rows;  // only now, so that all those loads are in flight together
      head.stage(keys, head.normalise(k).rows, v);
      auto weights = head.scores(window, queries, q, bias);
      const PerRow rescale = softmax.update(weights);
      sums = head.mix(OneTile ? sums : scale_rows(sums, rescale), weights, &head.staged->mixed);
    }
    head.store(out, 1, 0, queries, scale_rows(sums, softmax.inverse_sum()));
  }
}
