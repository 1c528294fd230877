#include "backward_one_tile.h"
#include "forward.h"
#include "sum_partials.h"

// The grid is (heads, tiles, groups). Heads come first so that a pixel's channels are read at about the same time.

// Blocks that an SM must fit, which limits their registers. A block loads and then computes, so it takes several to
// keep loads in flight. The numbers suit sm_90's kernels for 64-byte heads.
constexpr int min_blocks(int head_bytes, int wanted) {
#if __CUDA_ARCH__ == 900
  if (head_bytes == 64) return wanted;
#endif
  return 1;
}

__global__ void __launch_bounds__(kBiasBlock) pack_bias(const void* bias, float* packed, const PackBiasParams params) {
  pack_bias_block(bias, packed, params, {blockIdx.x, blockIdx.y, blockIdx.z}, threadIdx.x);
}

// With `__restrict__`, the compiler would move the loads of k and v behind a barrier.
template <typename Scalar, int Dim, int Tokens, bool OneTile>
__global__ void __launch_bounds__(kMaxThreads, min_blocks(Dim * sizeof(Scalar), OneTile ? 5 : 4))
    forward(const Scalar* qkv, const Scalar* padding, const float* packed_bias, const void* head_scales, Scalar* out,
            const AttentionParams params) {
  __shared__ Staged<Scalar, Dim, Tokens> staged;
  const float scale = head_scale(head_scales, params, blockIdx.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, &staged, blockIdx.x, threadIdx.x};
  attend<OneTile>(head, out, blockIdx.y, blockIdx.z);
}

template <typename Scalar, int Dim, int Tokens>
__global__ void __launch_bounds__(kMaxThreads, min_blocks(Dim * sizeof(Scalar), 3))
    backward_one_tile(const Scalar* qkv, const Scalar* padding, const float* packed_bias, const void* head_scales,
                      const Scalar* dout, Scalar* dqkv, float* saved, float* dbias, float* dscales, float* dpadding,
                      const AttentionParams params) {
  __shared__ OneTileShared<Scalar, Dim, Tokens> shared;
  const float scale = head_scale(head_scales, params, blockIdx.x);
  const Head<Scalar, Dim, Tokens> head = {qkv,    padding,        packed_bias, scale,
                                          params, &shared.staged, blockIdx.x,  threadIdx.x};
  one_tile_gradients(backward_of(head, dout, dqkv, {dbias, dscales, dpadding}, blockIdx.z), &shared);
}

template <typename Scalar, int Dim, int Tokens>
__global__ void __launch_bounds__(kMaxThreads, min_blocks(Dim * sizeof(Scalar), 3))
    backward(const Scalar* qkv, const Scalar* padding, const float* packed_bias, const void* head_scales,
             const Scalar* dout, Scalar* dqkv, float* saved, float* dbias, float* dscales, float* dpadding,
             const AttentionParams params) {
  __shared__ Staged<Scalar, Dim, Tokens> staged;
  __shared__ float statistics[kStatistics * kMaxTokens];
  const float scale = head_scale(head_scales, params, blockIdx.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, &staged, blockIdx.x, threadIdx.x};
  input_gradients(backward_of(head, dout, dqkv, {dbias, dscales, dpadding}, blockIdx.z), statistics, saved);
}

template <typename Scalar, int Dim, int Tokens>
__global__ void __launch_bounds__(kMaxThreads, min_blocks(Dim * sizeof(Scalar), 3))
    backward_bias(const Scalar* qkv, const Scalar* padding, const float* packed_bias, const void* head_scales,
                  const Scalar* dout, const float* saved, float* dbias, const AttentionParams params) {
  __shared__ Staged<Scalar, Dim, Tokens> staged;
  const float scale = head_scale(head_scales, params, blockIdx.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, &staged, blockIdx.x, threadIdx.x};
  bias_gradient(backward_of(head, dout, nullptr, {dbias}, blockIdx.z), saved, blockIdx.y);
}
