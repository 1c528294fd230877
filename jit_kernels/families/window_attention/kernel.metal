#include "backward_one_tile.h"
#include "forward.h"
#include "sum_partials.h"

[[kernel, max_total_threads_per_threadgroup(kBiasBlock)]]
void pack_bias(const device void* bias [[buffer(0)]], device float* packed [[buffer(1)]],
               constant PackBiasParams& params [[buffer(2)]], uint3 block [[threadgroup_position_in_grid]],
               uint3 tid [[thread_position_in_threadgroup]]) {
  pack_bias_block(bias, packed, params, block, tid.x);
}

template <typename Scalar, int Dim, int Tokens, bool OneTile>
[[kernel, max_total_threads_per_threadgroup(kMaxThreads)]]
void forward(const device Scalar* qkv [[buffer(0)]], const device Scalar* padding [[buffer(1)]],
             const device float* packed_bias [[buffer(2)]], const device void* head_scales [[buffer(3)]],
             device Scalar* out [[buffer(4)]], constant AttentionParams& params [[buffer(5)]],
             uint3 block [[threadgroup_position_in_grid]], uint3 tid [[thread_position_in_threadgroup]]) {
  threadgroup Staged<Scalar, Dim, Tokens> staged[1];
  const float scale = head_scale(head_scales, params, block.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, staged, block.x, tid.x};
  attend<OneTile>(head, out, block.y, block.z);
}

template <typename Scalar, int Dim, int Tokens>
[[kernel, max_total_threads_per_threadgroup(kMaxThreads)]]
void backward_one_tile(const device Scalar* qkv [[buffer(0)]], const device Scalar* padding [[buffer(1)]],
                       const device float* packed_bias [[buffer(2)]], const device void* head_scales [[buffer(3)]],
                       const device Scalar* dout [[buffer(4)]], device Scalar* dqkv [[buffer(5)]],
                       device float* saved [[buffer(6)]], device float* dbias [[buffer(7)]],
                       device float* dscales [[buffer(8)]], device float* dpadding [[buffer(9)]],
                       constant AttentionParams& params [[buffer(10)]], uint3 block [[threadgroup_position_in_grid]],
                       uint3 tid [[thread_position_in_threadgroup]]) {
  threadgroup OneTileShared<Scalar, Dim, Tokens> shared[1];
  const float scale = head_scale(head_scales, params, block.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, &shared->staged, block.x, tid.x};
  one_tile_gradients(backward_of(head, dout, dqkv, {dbias, dscales, dpadding}, block.z), shared);
}

template <typename Scalar, int Dim, int Tokens>
[[kernel, max_total_threads_per_threadgroup(kMaxThreads)]]
void backward(const device Scalar* qkv [[buffer(0)]], const device Scalar* padding [[buffer(1)]],
              const device float* packed_bias [[buffer(2)]], const device void* head_scales [[buffer(3)]],
              const device Scalar* dout [[buffer(4)]], device Scalar* dqkv [[buffer(5)]],
              device float* saved [[buffer(6)]], device float* dbias [[buffer(7)]],
              device float* dscales [[buffer(8)]], device float* dpadding [[buffer(9)]],
              constant AttentionParams& params [[buffer(10)]], uint3 block [[threadgroup_position_in_grid]],
              uint3 tid [[thread_position_in_threadgroup]]) {
  threadgroup Staged<Scalar, Dim, Tokens> staged[1];
  threadgroup float statistics[kStatistics * kMaxTokens];
  const float scale = head_scale(head_scales, params, block.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, staged, block.x, tid.x};
  input_gradients(backward_of(head, dout, dqkv, {dbias, dscales, dpadding}, block.z), statistics, saved);
}

template <typename Scalar, int Dim, int Tokens>
[[kernel, max_total_threads_per_threadgroup(kMaxThreads)]]
void backward_bias(const device Scalar* qkv [[buffer(0)]], const device Scalar* padding [[buffer(1)]],
                   const device float* packed_bias [[buffer(2)]], const device void* head_scales [[buffer(3)]],
                   const device Scalar* dout [[buffer(4)]], const device float* saved [[buffer(5)]],
                   device float* dbias [[buffer(6)]], constant AttentionParams& params [[buffer(7)]],
                   uint3 block [[threadgroup_position_in_grid]], uint3 tid [[thread_position_in_threadgroup]]) {
  threadgroup Staged<Scalar, Dim, Tokens> staged[1];
  const float scale = head_scale(head_scales, params, block.x);
  const Head<Scalar, Dim, Tokens> head = {qkv, padding, packed_bias, scale, params, staged, block.x, tid.x};
  bias_gradient(backward_of(head, dout, nullptr, {dbias}, block.z), saved, block.y);
}
