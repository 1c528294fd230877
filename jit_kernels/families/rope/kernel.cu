// q and k may be their own results, so nothing here is `__restrict__`.
#include "backward.h"
#include "fold.h"
#include "forward.h"

JK_INLINE Team this_team() { return {threadIdx.x, threadIdx.y, blockDim.x, blockDim.y}; }

template <typename Scalar, bool Split>
__global__ void __launch_bounds__(kMostThreads)
    forward(const Scalar* q, const Scalar* k, const void* matrices, const void* q_weight, const void* k_weight,
            Scalar* q_out, Scalar* k_out, const Heads plan) {
  const Task task = task_of(this_team(), blockIdx.x, plan);
  forward_in_registers<Split>(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_out, k_out), plan, task);
}

__global__ void __launch_bounds__(kMostThreads)
    forward_generic(const void* q, const void* k, const void* matrices, const void* q_weight, const void* k_weight,
                    void* q_out, void* k_out, const Heads plan) {
  const Task task = task_of(this_team(), blockIdx.x, plan);
  forward_looped(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_out, k_out), plan, task);
}

template <typename Scalar, bool Split>
__global__ void __launch_bounds__(kMostThreads)
    backward(const Scalar* q, const Scalar* k, const void* matrices, const void* q_weight, const void* k_weight,
             const Scalar* q_dy, const Scalar* k_dy, Scalar* dq, Scalar* dk, float* q_sums, float* k_sums,
             const Heads plan) {
  __shared__ float scratch[kMostThreads * kPack];
  const Task task = task_of(this_team(), blockIdx.x, plan);
  backward_in_registers<Split>(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_dy, k_dy),
                               task.of(dq, dk), task.of(q_sums, k_sums), plan, task, scratch);
}

__global__ void __launch_bounds__(kMostThreads)
    backward_generic(const void* q, const void* k, const void* matrices, const void* q_weight, const void* k_weight,
                     const void* q_dy, const void* k_dy, void* dq, void* dk, float* q_sums, float* k_sums,
                     const Heads plan) {
  const Task task = task_of(this_team(), blockIdx.x, plan);
  backward_looped(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_dy, k_dy), task.of(dq, dk),
                  task.of(q_sums, k_sums), plan, task);
}
