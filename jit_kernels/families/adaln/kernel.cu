#include "backward.h"
#include "fold.h"
#include "forward.h"

// With `__restrict__` on scale and shift, the compiler would put off their loads until after the sums.
template <typename Scalar, typename Modulation, int Packs, bool Centred>
__global__ void __launch_bounds__(jk::Block::kMostThreads)
    forward(const Scalar* __restrict__ x, const Modulation* scale, const Modulation* shift, Scalar* __restrict__ y,
            const Forward plan) {
  forward_in_registers<Packs, Centred>(x, scale, shift, y, plan, jk::this_block());
}

__global__ void __launch_bounds__(jk::Block::kMostThreads)
    forward_generic(const void* x, const void* scale, const void* shift, void* y, const Forward plan) {
  forward_looped(x, scale, shift, y, plan, jk::this_block());
}

template <typename Scalar, int Packs>
__global__ void __launch_bounds__(jk::Block::kMostThreads)
    backward(const Scalar* __restrict__ x, const void* __restrict__ scale, const Scalar* __restrict__ dy,
             Scalar* __restrict__ dx, void* dscale, void* dshift, const Backward plan) {
  backward_in_registers<Packs>(x, scale, dy, dx, dscale, dshift, plan, jk::this_block());
}

__global__ void __launch_bounds__(jk::Block::kMostThreads)
    backward_generic(const void* x, const void* scale, const void* dy, void* dx, void* dscale, void* dshift,
                     const Backward plan) {
  backward_looped(x, scale, dy, dx, dscale, dshift, plan, jk::this_block());
}
