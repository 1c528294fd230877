#include "apply.h"
#include "measure.h"

template <typename Scalar>
__global__ void __launch_bounds__(kThreads)
    measure_pixels(Scalar* x, const void* bias, const Scalar* residual, float* partials, const Groups plan) {
  __shared__ float scratch[2 * kThreads * kPack];
  const uint2 member = {threadIdx.x, threadIdx.y}, size = {blockDim.x, blockDim.y};
  measure_by_pixel(x, bias, residual, partials, plan, blockIdx.x, member, size, scratch);
}

template <typename Scalar>
__global__ void __launch_bounds__(kThreads)
    measure_planes(const Scalar* x, float* partials, const Groups plan) {
  measure_by_plane(x, partials, plan, jk::this_block());
}

__global__ void __launch_bounds__(kThreads)
    measure_generic(const void* x, float* partials, const Groups plan) {
  measure_strided(x, partials, plan, jk::this_block());
}

__global__ void __launch_bounds__(kThreads)
    pool(const float* partials, float* pools, uint32_t parts) {
  pool_parts(partials, pools, parts, jk::this_block());
}

template <typename Scalar>
__global__ void __launch_bounds__(kThreads)
    apply_pixels(const Scalar* x, const float* pools, const void* weight, const void* bias, Scalar* y,
                 const Groups plan) {
  const uint2 member = {threadIdx.x, threadIdx.y}, size = {blockDim.x, blockDim.y};
  apply_by_pixel(x, y, {pools, weight, bias}, plan, blockIdx.x, member, size);
}

template <typename Scalar>
__global__ void __launch_bounds__(kThreads)
    apply_planes(const Scalar* x, const float* pools, const void* weight, const void* bias, Scalar* y,
                 const Groups plan) {
  apply_by_plane(x, y, {pools, weight, bias}, plan, blockIdx.x, threadIdx.x, blockDim.x);
}

__global__ void __launch_bounds__(kThreads)
    apply_generic(const void* x, const float* pools, const void* weight, const void* bias, void* y, const Groups plan) {
  apply_strided(x, y, {pools, weight, bias}, plan, blockIdx.x, threadIdx.x, blockDim.x);
}
