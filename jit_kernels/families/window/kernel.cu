// Roll, pad and partition in one pass, and the way back. Each kernel is the other's backward.
//
// Both are gathers: a thread owns packs of the contiguous output, and works out where each comes from. So
// every byte is read at most once and written once, as in a copy, and the input may have any strides.
// Nothing is computed on the data, so one kernel serves every dtype.

#include "divisor.h"
#include "pack.h"

constexpr int kThreads = 512;

// Strides count packs of the input.
template <typename Index>
struct Axis {
  jk::Divisor<Index> size;    // of the map, without padding
  jk::Divisor<Index> window;  // pixels in a window
  jk::Divisor<Index> count;   // windows that cover the map
  Index period;               // where the roll wraps: the padded size if padding comes first, or else the size
  Index shift;                // added to an output position to find its input position; below `period`
  Index stride;               // from pixel to pixel
};

template <int Rank, typename Index>
struct Geometry {
  Index total;  // packs in the output
  jk::Divisor<Index> channels;
  Index channel_stride;
  Index outer_stride;  // from image to image, or from window to window
  Axis<Index> axes[Rank];
};

template <typename Index>
__device__ __forceinline__ Index rolled(Index position, const Axis<Index>& axis) {
  position += axis.shift;
  return position < axis.period ? position : position - axis.period;
}

// `locate(pixel, offset)` adds the place of an output pixel's source to `offset`, or is false for padding.
template <typename Pack, int Rank, typename Index, typename Locate>
__device__ __forceinline__ void gather(const Pack* __restrict__ input, Pack* __restrict__ output,
                                       const Geometry<Rank, Index>& geometry, Locate locate) {
  // 16 bytes in flight a thread fill an H100's memory bus, and more were slower. Narrow packs need several.
  constexpr int kPacksPerThread = sizeof(Pack) >= 4 ? 16 / sizeof(Pack) : 4;
  const Index first = Index(blockIdx.x) * (kThreads * kPacksPerThread) + threadIdx.x;
  Pack packs[kPacksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const Index pack = first + i * kThreads;
    Index pixel = pack;
    Index offset = jk::take_digit(pixel, geometry.channels) * geometry.channel_stride;
    if (locate(pixel, offset) && pack < geometry.total) packs[i] = input[offset];
  }
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const Index pack = first + i * kThreads;
    if (pack < geometry.total) output[pack] = packs[i];
  }
}

// (B, *size, C) -> (B, *count, *window, C)
template <int Width, int Rank, typename Index>
__global__ void __launch_bounds__(kThreads)
    partition(const jk::Bytes<Width>* __restrict__ map, jk::Bytes<Width>* __restrict__ windows,
              const Geometry<Rank, Index> geometry) {
  gather(map, windows, geometry, [&](Index rest, Index& offset) {
    Index within[Rank];
#pragma unroll
    for (int a = Rank - 1; a >= 0; --a) within[a] = jk::take_digit(rest, geometry.axes[a].window);
    bool real = true;
#pragma unroll
    for (int a = Rank - 1; a >= 0; --a) {
      const Axis<Index>& axis = geometry.axes[a];
      const Index position = jk::take_digit(rest, axis.count) * axis.window.value + within[a];
      const Index source = rolled(position, axis);
      // Padding added after the roll lies past the period; padding added before it is rolled along.
      real &= position < axis.period && source < axis.size.value;
      offset += source * axis.stride;
    }
    offset += rest * geometry.outer_stride;
    return real;
  });
}

// (B, *count, *window, C) -> (B, *size, C)
template <int Width, int Rank, typename Index>
__global__ void __launch_bounds__(kThreads)
    merge(const jk::Bytes<Width>* __restrict__ windows, jk::Bytes<Width>* __restrict__ map,
          const Geometry<Rank, Index> geometry) {
  gather(windows, map, geometry, [&](Index rest, Index& offset) {
    // Windows lie row-major, so a step along an axis passes all the windows of the axes after it.
    Index step = geometry.outer_stride;
#pragma unroll
    for (int a = Rank - 1; a >= 0; --a) {
      const Axis<Index>& axis = geometry.axes[a];
      Index window = rolled(jk::take_digit(rest, axis.size), axis);
      offset += jk::take_digit(window, axis.window) * axis.stride;
      offset += window * step;
      step *= axis.count.value;
    }
    offset += rest * step;
    return true;
  });
}
