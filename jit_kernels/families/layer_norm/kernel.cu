#include "backward.h"
#include "forward.h"
#include "sum_partials.h"

// Without the second bound, ptxas would spill a few registers to fit one more block.
template <bool PostNorm>
__global__ void __launch_bounds__(kThreads, 1)
    forward(const void* x, const void* residual, const void* weight, const void* bias, const void* scale, void* y,
            void* total, const ForwardParams params) {
  jk::FastBlock block = jk::this_fast_block();
  block.index = gridDim.x - 1 - block.index;  // the matmul before has left its last rows in L2; the next wants the first
  forward_in_registers<PostNorm>({x, residual, weight, bias, scale, y, total}, params, block);
}

__global__ void __launch_bounds__(kThreads, 1)
    forward_generic(const void* x, const void* residual, const void* weight, const void* bias, const void* scale,
                    void* y, void* total, const ForwardParams params) {
  forward_looped({x, residual, weight, bias, scale, y, total}, params, jk::this_fast_block());
}

// Three blocks on each SM, as `BACKWARD_THREADS` in plan.py expects.
__global__ void __launch_bounds__(kThreads, 3)
    backward(const void* dy, const void* dtotal, const void* values, const void* weight, const void* scale, void* dx,
             void* dresidual, void* dweight, void* dbias, const BackwardParams params) {
  __shared__ __align__(16) float sums[kThreads * kSumsPerThread];
  backward_in_registers({dy, dtotal, values, weight, scale, dx, dresidual, dweight, dbias}, params,
                        jk::this_fast_block(), sums);
}

__global__ void __launch_bounds__(kThreads, 1)
    backward_generic(const void* dy, const void* dtotal, const void* values, const void* weight, const void* scale,
                     void* dx, void* dresidual, void* dweight, void* dbias, const BackwardParams params) {
  backward_looped({dy, dtotal, values, weight, scale, dx, dresidual, dweight, dbias}, params, jk::this_fast_block());
}
