#include "softmax.h"

template <bool Packed>
__global__ void __launch_bounds__(jk::Block::kMostThreads, Packed ? 2 : 1)
    forward(const float* products, const void* mask, void* weights, float* statistics, const Tile tile) {
  softmax_forward<Packed>(products, mask, weights, statistics, tile, jk::this_block());
}

template <bool Packed>
__global__ void __launch_bounds__(jk::Block::kMostThreads)
    backward(const float* products, const void* mask, const float* dweights, const float* statistics, void* weights,
             void* dlogits, const Tile tile) {
  softmax_backward<Packed>(products, mask, dweights, statistics, weights, dlogits, tile, jk::this_block());
}
