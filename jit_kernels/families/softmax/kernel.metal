#include "softmax.h"

template <bool Packed>
[[kernel]] void forward(const device float* products [[buffer(0)]], const device void* mask [[buffer(1)]],
                        device void* weights [[buffer(2)]], device float* statistics [[buffer(3)]],
                        constant Tile& tile [[buffer(4)]], uint block [[threadgroup_position_in_grid]],
                        uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  threadgroup float scratch[jk::Block::kScratch];
  softmax_forward<Packed>(products, mask, weights, statistics, tile, {block, member, size, scratch});
}

template <bool Packed>
[[kernel]] void backward(const device float* products [[buffer(0)]], const device void* mask [[buffer(1)]],
                         const device float* dweights [[buffer(2)]], const device float* statistics [[buffer(3)]],
                         device void* weights [[buffer(4)]], device void* dlogits [[buffer(5)]],
                         constant Tile& tile [[buffer(6)]], uint block [[threadgroup_position_in_grid]],
                         uint member [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  softmax_backward<Packed>(products, mask, dweights, statistics, weights, dlogits, tile, {block, member, size});
}
