// The row reduction with no Python around it, at both warp widths and in both orders.
#include <cuda_runtime.h>

#include "../../../jit_kernels/toolchain/emulator/runtime/job.h"
#include "language.cu"

extern "C" void jk_run(const jk::emulator::Job*);

float x[2000], sums[2];

int main() {
  for (int i = 0; i < 2000; ++i) x[i] = i;
  for (int mode = 0; mode < 4; ++mode) {
    jk::emulator::Report report{};
    const jk::emulator::Job job{&jk::emulator::link, [](int, const char*) { row_sums(x, sums, 1000); },
                                0, nullptr, 0, {2, 1, 1}, {256, 1, 1}, 0, 32 << mode % 2, mode > 1, &report};
    sums[0] = sums[1] = 0;
    jk_run(&job);
    printf("%.0f %.0f %s\n", sums[0], sums[1], report.message);
  }
}
