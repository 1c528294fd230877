#include "gather.h"

template <int Width, int Rank, typename Index>
__global__ void __launch_bounds__(kThreads)
    partition(const jk::Bytes<Width>* __restrict__ map, jk::Bytes<Width>* __restrict__ windows,
              const Geometry<Rank, Index> geometry) {
  gather<ToWindows>(map, windows, geometry, blockIdx.x, threadIdx.x);
}

template <int Width, int Rank, typename Index>
__global__ void __launch_bounds__(kThreads)
    merge(const jk::Bytes<Width>* __restrict__ windows, jk::Bytes<Width>* __restrict__ map,
          const Geometry<Rank, Index> geometry) {
  gather<ToMap>(windows, map, geometry, blockIdx.x, threadIdx.x);
}
