// The second half of a sum over rows. A backward kernel leaves rows of partial sums, and this adds them up in
// a fixed order: atomics would save the launch, but give other bits on every run.
//
// Including this gives a source the kernel `fold`.
#pragma once

#include "floats.h"

namespace jk {

JK_CONSTANT int kFoldColumns = 8;  // 32 bytes, the least that memory delivers
JK_CONSTANT int kFoldDepth = 32;
JK_CONSTANT int kFoldThreads = kFoldColumns * kFoldDepth;

// Two sums at once, each from (groups, rows, width) in fp32 to (groups, width). `families/rows.py` fills it in.
struct Fold {
  uint32_t width, strips;  // a block takes a strip of `kFoldColumns` columns
  uint32_t rows[2];
  Dtype dtypes[2];
};

// `block.y` says which of the two. `scratch` holds `kFoldThreads` floats.
JK_INLINE void fold_strip(Global<const float> partials, Global<void> sums, Uniform<Fold> plan, uint2 block,
                          uint32_t member, Shared<float> scratch) {
  const int64_t group = block.x / plan.strips, rows = plan.rows[block.y];
  const uint32_t column = block.x % plan.strips * kFoldColumns + member % kFoldColumns;
  float sum = 0;
  if (column < plan.width) {
#pragma unroll 8
    for (int64_t row = member / kFoldColumns; row < rows; row += kFoldDepth) {
      sum += partials[(group * rows + row) * plan.width + column];
    }
  }
  scratch[member] = sum;
  barrier();
  if (member >= kFoldColumns || column >= plan.width) return;
#pragma unroll
  for (int i = 1; i < kFoldDepth; ++i) sum += scratch[i * kFoldColumns + member];
  store_one(sums, group * plan.width + column, plan.dtypes[block.y], sum);
}

}  // namespace jk

#ifdef __METAL_VERSION__

[[kernel]] void fold(const device float* first [[buffer(0)]], const device float* second [[buffer(1)]],
                     device void* first_sums [[buffer(2)]], device void* second_sums [[buffer(3)]],
                     constant jk::Fold& plan [[buffer(4)]], uint2 block [[threadgroup_position_in_grid]],
                     uint2 member [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[jk::kFoldThreads];
  jk::fold_strip(block.y ? second : first, block.y ? second_sums : first_sums, plan, block, member.x, scratch);
}

#else

__global__ void __launch_bounds__(jk::kFoldThreads)
    fold(const float* first, const float* second, void* first_sums, void* second_sums, const jk::Fold plan) {
  __shared__ float scratch[jk::kFoldThreads];
  const uint2 block = {blockIdx.x, blockIdx.y};
  jk::fold_strip(block.y ? second : first, block.y ? second_sums : first_sums, plan, block, threadIdx.x, scratch);
}

#endif
