#include "backward.h"
#include "fold.h"
#include "forward.h"

template <typename Scalar, bool Split>
[[kernel]] void forward(
    const device Scalar* q [[buffer(0)]], const device Scalar* k [[buffer(1)]],
    const device void* matrices [[buffer(2)]], const device void* q_weight [[buffer(3)]],
    const device void* k_weight [[buffer(4)]], device Scalar* q_out [[buffer(5)]], device Scalar* k_out [[buffer(6)]],
    constant Heads& plan [[buffer(7)]], uint2 block [[threadgroup_position_in_grid]],
    uint2 member [[thread_position_in_threadgroup]], uint2 size [[threads_per_threadgroup]]) {
  const Task task = task_of({member.x, member.y, size.x, size.y}, block.x, plan);
  forward_in_registers<Split>(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_out, k_out), plan, task);
}

[[kernel]] void forward_generic(
    const device void* q [[buffer(0)]], const device void* k [[buffer(1)]],
    const device void* matrices [[buffer(2)]], const device void* q_weight [[buffer(3)]],
    const device void* k_weight [[buffer(4)]], device void* q_out [[buffer(5)]], device void* k_out [[buffer(6)]],
    constant Heads& plan [[buffer(7)]], uint2 block [[threadgroup_position_in_grid]],
    uint2 member [[thread_position_in_threadgroup]], uint2 size [[threads_per_threadgroup]]) {
  const Task task = task_of({member.x, member.y, size.x, size.y}, block.x, plan);
  forward_looped(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_out, k_out), plan, task);
}

template <typename Scalar, bool Split>
[[kernel]] void backward(
    const device Scalar* q [[buffer(0)]], const device Scalar* k [[buffer(1)]],
    const device void* matrices [[buffer(2)]], const device void* q_weight [[buffer(3)]],
    const device void* k_weight [[buffer(4)]], const device Scalar* q_dy [[buffer(5)]],
    const device Scalar* k_dy [[buffer(6)]], device Scalar* dq [[buffer(7)]], device Scalar* dk [[buffer(8)]],
    device float* q_sums [[buffer(9)]], device float* k_sums [[buffer(10)]], constant Heads& plan [[buffer(11)]],
    uint2 block [[threadgroup_position_in_grid]], uint2 member [[thread_position_in_threadgroup]],
    uint2 size [[threads_per_threadgroup]]) {
  threadgroup float scratch[kMostThreads * kPack];
  const Task task = task_of({member.x, member.y, size.x, size.y}, block.x, plan);
  backward_in_registers<Split>(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_dy, k_dy),
                               task.of(dq, dk), task.of(q_sums, k_sums), plan, task, scratch);
}

[[kernel]] void backward_generic(
    const device void* q [[buffer(0)]], const device void* k [[buffer(1)]],
    const device void* matrices [[buffer(2)]], const device void* q_weight [[buffer(3)]],
    const device void* k_weight [[buffer(4)]], const device void* q_dy [[buffer(5)]],
    const device void* k_dy [[buffer(6)]], device void* dq [[buffer(7)]], device void* dk [[buffer(8)]],
    device float* q_sums [[buffer(9)]], device float* k_sums [[buffer(10)]], constant Heads& plan [[buffer(11)]],
    uint2 block [[threadgroup_position_in_grid]], uint2 member [[thread_position_in_threadgroup]],
    uint2 size [[threads_per_threadgroup]]) {
  const Task task = task_of({member.x, member.y, size.x, size.y}, block.x, plan);
  backward_looped(task.of(q, k), matrices, task.of(q_weight, k_weight), task.of(q_dy, k_dy), task.of(dq, dk),
                  task.of(q_sums, k_sums), plan, task);
}
