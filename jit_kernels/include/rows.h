// A tensor as rows of numbers, at three indices and any strides. `families/rows.py` is the host's half.
#pragma once

#include "floats.h"

namespace jk {

struct Place {
  uint32_t outer, middle, inner;
};

// Strides count elements, and are 0 along an axis that is broadcast.
struct Layout {
  int64_t outer, middle, inner;
  int64_t step;  // along a row
  Dtype dtype;
};

JK_INLINE int64_t start(Uniform<Layout> layout, Place place) {
  return place.outer * layout.outer + place.middle * layout.middle + place.inner * layout.inner;
}

// One row, for kernels that take an element at a time.
template <typename Void>
struct Row {
  Global<Void> data;
  int64_t first, step;
  Dtype dtype;

  JK_INLINE float operator[](int64_t column) const { return load_one(data, first + column * step, dtype); }
  JK_INLINE void set(int64_t column, float number) const { store_one(data, first + column * step, dtype, number); }
};

template <typename Void>
JK_INLINE Row<Void> row(Global<Void> data, Uniform<Layout> layout, Place place) {
  return {data, start(layout, place), layout.step, layout.dtype};
}

}  // namespace jk
