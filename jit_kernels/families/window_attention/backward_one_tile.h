// The backward for a window of one tile, such as Swin's 7x7. The block holds all its scores, so it computes them once,
// and transposes p and dscores through shared memory: five matrix products where backward.h takes seven.
#pragma once

#include "backward.h"

// Keys and values are no longer needed once there is something to transpose.
template <typename Scalar, int Dim, int Tokens>
union OneTileShared {
  Staged<Scalar, Dim, Tokens> staged;
  struct {
    jk::SharedTile<Scalar, Tokens, Tokens> weights;
    jk::SharedTile<Scalar, Tokens, Dim> rows;
  } transposing;
};

// The warp's 16 rows of weights.T @ rows, where each warp brings 16 rows of both. Every thread must call it.
template <typename Scalar, int Dim, int Tokens>
JK_INLINE_ON_GPU jk::Accumulator<Dim> mix_transposed(Head<Scalar, Dim, Tokens> head,
                                                     jk::Fragment<Scalar, Tokens> weights,
                                                     jk::Fragment<Scalar, Dim> rows,
                                                     jk::Shared<OneTileShared<Scalar, Dim, Tokens>> shared) {
  jk::barrier();
  jk::store(&shared->transposing.weights, head.first_token(0), weights, head.lane());
  jk::store(&shared->transposing.rows, head.first_token(0), rows, head.lane());
  jk::barrier();
  const auto transposed = jk::load_transposed(&shared->transposing.weights, head.first_token(0), head.lane());
  return jk::mma(jk::Accumulator<Dim>{}, transposed, &shared->transposing.rows, head.lane(), head.params.allow_tf32);
}

template <typename Scalar, int Dim, int Tokens>
JK_INLINE void one_tile_gradients(Backward<Head<Scalar, Dim, Tokens>> backward,
                                  jk::Shared<OneTileShared<Scalar, Dim, Tokens>> shared) {
  const auto head = backward.head;
  jk::Uniform<AttentionParams> params = head.params;
  jk::Accumulator<Tokens> dbias = {};
  float dscale = 0;
  for (uint32_t index = backward.group; index < params.windows; index += params.groups) {
    const Window window = window_at(params.geometry, index);
    const TokenPair tokens = head.locate(window, 0);
    const auto raw_k = head.load(kKey, tokens), v = head.load(kValue, tokens);
    const auto raw_q = head.load(kQuery, tokens), dout = backward.load_dout(tokens);
    const auto bias = head.bias(kQuery, 0, 0);
    const auto k = head.normalise(raw_k), q = head.normalise(raw_q);
    head.stage(tokens, k.rows, v);

    OnlineSoftmax softmax;
    auto p = head.scores(window, tokens, q.rows, bias);
    softmax.update(p);
    p = scale_rows(p, softmax.inverse_sum());
    auto dscores = backward.dp(dout);
    const PerRow delta = dot_rows(p, dscores);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) dscores.row[r].at[i] = p.row[r].at[i] * (dscores.row[r].at[i] - delta.at[r]);
    }
    if (params.needs_dbias) dbias = add(dbias, dscores);

    const auto dq = head.mix({}, dscores, &head.staged->scored);
    const auto dv = mix_transposed(head, jk::narrow<Scalar>(p), dout, shared);
    const auto dk = mix_transposed(head, jk::narrow<Scalar>(dscores), q.rows, shared);
    dscale += backward.store_dq(tokens, q, dq);
    backward.store_gradient(window, kKey, tokens, backward.input_gradient(dk, k));
    backward.store_gradient(window, kValue, tokens, dv);
  }
  if (params.needs_dbias) backward.store_dbias(dbias, 0, 0);
  backward.store_dscale(dscale);
}
