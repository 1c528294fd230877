#include "backward.h"
#include "fold.h"
#include "forward.h"

template <typename Scalar, int Packs>
__global__ void __launch_bounds__(kMostThreads)
    forward(const Scalar* __restrict__ x, const void* __restrict__ scale, const void* __restrict__ shift,
            Scalar* __restrict__ y, const Forward plan) {
  __shared__ float scratch[jk::TeamSums::kScratch];
  forward_in_registers<Packs>(x, scale, shift, y, plan, blockIdx.x, {jk::this_team(), scratch});
}

__global__ void __launch_bounds__(kMostThreads)
    forward_generic(const void* x, const void* scale, const void* shift, void* y, const Forward plan) {
  __shared__ float scratch[jk::TeamSums::kScratch];
  forward_looped(x, scale, shift, y, plan, blockIdx.x, {jk::this_team(), scratch});
}

template <typename Scalar, int Packs>
__global__ void __launch_bounds__(kMostThreads)
    backward(const Scalar* __restrict__ x, const void* __restrict__ scale, const Scalar* __restrict__ dy,
             Scalar* __restrict__ dx, void* dscale, void* dshift, const Backward plan) {
  __shared__ float scratch[jk::TeamSums::kScratch];
  backward_in_registers<Packs>(x, scale, dy, dx, dscale, dshift, plan, blockIdx.x, {jk::this_team(), scratch});
}

__global__ void __launch_bounds__(kMostThreads)
    backward_generic(const void* x, const void* scale, const void* dy, void* dx, void* dscale, void* dshift,
                     const Backward plan) {
  __shared__ float scratch[jk::TeamSums::kScratch];
  backward_looped(x, scale, dy, dx, dscale, dshift, plan, blockIdx.x, {jk::this_team(), scratch});
}
