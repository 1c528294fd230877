#include "apply.h"
#include "measure.h"

template <typename Scalar>
[[kernel]] void measure_pixels(device Scalar* x [[buffer(0)]], const device void* bias [[buffer(1)]],
                               const device Scalar* residual [[buffer(2)]], device float* partials [[buffer(3)]],
                               constant Groups& plan [[buffer(4)]], uint2 block [[threadgroup_position_in_grid]],
                               uint2 member [[thread_position_in_threadgroup]],
                               uint2 size [[threads_per_threadgroup]]) {
  threadgroup float scratch[2 * kThreads * kPack];
  measure_by_pixel(x, bias, residual, partials, plan, block.x, member, size, scratch);
}

template <typename Scalar>
[[kernel]] void measure_planes(const device Scalar* x [[buffer(0)]], device float* partials [[buffer(1)]],
                               constant Groups& plan [[buffer(2)]], uint block [[threadgroup_position_in_grid]],
                               uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  threadgroup float scratch[jk::Block::kScratch];
  measure_by_plane(x, partials, plan, {block, member, size, scratch});
}

[[kernel]] void measure_generic(const device void* x [[buffer(0)]], device float* partials [[buffer(1)]],
                                constant Groups& plan [[buffer(2)]], uint block [[threadgroup_position_in_grid]],
                                uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  threadgroup float scratch[jk::Block::kScratch];
  measure_strided(x, partials, plan, {block, member, size, scratch});
}

[[kernel]] void pool(const device float* partials [[buffer(0)]], device float* pools [[buffer(1)]],
                     constant uint& parts [[buffer(2)]], uint block [[threadgroup_position_in_grid]],
                     uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  threadgroup float scratch[jk::Block::kScratch];
  pool_parts(partials, pools, parts, {block, member, size, scratch});
}

template <typename Scalar>
[[kernel]] void apply_pixels(const device Scalar* x [[buffer(0)]], const device float* pools [[buffer(1)]],
                             const device void* weight [[buffer(2)]], const device void* bias [[buffer(3)]],
                             device Scalar* y [[buffer(4)]], constant Groups& plan [[buffer(5)]],
                             uint2 block [[threadgroup_position_in_grid]],
                             uint2 member [[thread_position_in_threadgroup]], uint2 size [[threads_per_threadgroup]]) {
  apply_by_pixel(x, y, {pools, weight, bias}, plan, block.x, member, size);
}

template <typename Scalar>
[[kernel]] void apply_planes(const device Scalar* x [[buffer(0)]], const device float* pools [[buffer(1)]],
                             const device void* weight [[buffer(2)]], const device void* bias [[buffer(3)]],
                             device Scalar* y [[buffer(4)]], constant Groups& plan [[buffer(5)]],
                             uint block [[threadgroup_position_in_grid]],
                             uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  apply_by_plane(x, y, {pools, weight, bias}, plan, block, member, size);
}

[[kernel]] void apply_generic(const device void* x [[buffer(0)]], const device float* pools [[buffer(1)]],
                              const device void* weight [[buffer(2)]], const device void* bias [[buffer(3)]],
                              device void* y [[buffer(4)]], constant Groups& plan [[buffer(5)]],
                              uint block [[threadgroup_position_in_grid]],
                              uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  apply_strided(x, y, {pools, weight, bias}, plan, block, member, size);
}
