// Matrix products of small tiles, by one warp: on tensor cores where `JK_TENSOR_CORES` is defined (NVIDIA's sm_80 and
// later), and with shuffles and FMAs everywhere else. Both accumulate in fp32.
//
// The left operand and the result have 16 rows and live in registers, in one layout, so that a result can be the left
// operand of the next product. The right operand is in shared memory. Every other size is a multiple of 16.
//
// A lane holds two rows, and of every eight columns two:
//
//             columns   0 1   2 3   4 5   6 7   8 9  ...
//     rows 0 and 8   lane 0     1     2     3     0
//     rows 1 and 9   lane 4     5     6     7     4
//     ...
//
// So `reduce_over_lanes(values, kLanesPerRow)` finishes a reduction along the rows.
#pragma once

#include "floats.h"
#include "mma_sm80.h"

namespace jk {

JK_CONSTANT int kTileRows = 16, kLanesPerRow = 4;

// Where a lane's `row[r].at[i]` lies in the tile.
JK_INLINE uint32_t tile_row(uint32_t lane, int r) { return lane / kLanesPerRow + 8 * r; }
JK_INLINE uint32_t tile_column(uint32_t lane, int i) { return i / 2 * 8 + lane % kLanesPerRow * 2 + i % 2; }

// A lane's share of 16 x `Columns` fp32 values.
template <int Columns>
struct Accumulator {
  Floats<Columns / kLanesPerRow> row[2];
};

// The same in fp16, bf16 or fp32: a left operand.
template <typename Scalar, int Columns>
struct Fragment {
  Words<Scalar, Columns / kLanesPerRow> row[2];
};

// A right operand, row-major. The 16 spare bytes after each row prevent bank conflicts.
template <typename Scalar, int Rows, int Columns>
struct alignas(16) SharedTile {
  static_assert(Rows % 16 == 0 && Columns % 16 == 0, "a tile's sizes are multiples of 16");
  uint32_t words[Rows][(Columns * sizeof(Scalar) + 16) / 4];
};

template <typename Scalar, int Columns>
JK_INLINE Fragment<Scalar, Columns> narrow(Accumulator<Columns> values) {
  return {{narrow<Scalar>(values.row[0]), narrow<Scalar>(values.row[1])}};
}

template <typename Scalar, int Columns>
JK_INLINE Accumulator<Columns> widen(Fragment<Scalar, Columns> values) {
  return {{widen(values.row[0]), widen(values.row[1])}};
}

// Writes 16 rows of a shared tile. A `barrier()` must come between this and a product that reads them.
template <typename Scalar, int Rows, int Columns>
JK_INLINE void store(Shared<SharedTile<Scalar, Rows, Columns>> tile, uint32_t first_row,
                     Fragment<Scalar, Columns> values, uint32_t lane) {
  constexpr int kPerWord = 4 / sizeof(Scalar);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < Columns / kLanesPerRow; i += kPerWord) {
      tile->words[first_row + tile_row(lane, r)][tile_column(lane, i) / kPerWord] = values.row[r].at[i / kPerWord];
    }
  }
}

namespace detail {

// Columns `column` and `column + 1`, of which the first is even.
template <typename Scalar, int Rows, int Columns>
JK_INLINE Floats<2> pair_at(Shared<SharedTile<Scalar, Rows, Columns>> tile, uint32_t row, uint32_t column) {
  constexpr int kWords = sizeof(Scalar) / 2;
  Words<Scalar, 2> pair;
#pragma unroll
  for (int w = 0; w < kWords; ++w) pair.at[w] = tile->words[row][column / 2 * kWords + w];
  return widen(pair);
}

// The first two values of another lane's share of a row.
template <typename Scalar, int Count>
JK_INLINE Floats<2> first_pair_of(Words<Scalar, Count> row, uint32_t lane) {
  constexpr int kWords = sizeof(Scalar) / 2;
  Words<Scalar, 2> pair;
#pragma unroll
  for (int w = 0; w < kWords; ++w) pair.at[w] = shuffle(row.at[w], lane);
  return widen(pair);
}

template <typename Scalar, int Count>
JK_INLINE Words<Scalar, Count> drop_first_pair(Words<Scalar, Count> row) {
  constexpr int kWords = sizeof(Scalar) / 2;
#pragma unroll
  for (int w = kWords; w < Count / 2 * kWords; ++w) row.at[w - kWords] = row.at[w];
  return row;
}

// A step takes two columns of `a` from the lane that holds them, and updates each 2x2 block of `c`. Shifting `a`, in
// place of indexing it, keeps it in registers with the loops rolled. Unrolled, they are several times slower to build.
template <bool Transposed, typename Scalar, int N, int K, typename Tile>
JK_INLINE Accumulator<N> mma_by_fma(Accumulator<N> c, Fragment<Scalar, K> a, Tile b, uint32_t lane) {
#pragma unroll 1
  for (int i = 0; i < K / kLanesPerRow; i += 2) {
#pragma unroll 1
    for (uint32_t neighbour = 0; neighbour < kLanesPerRow; ++neighbour) {
      const uint32_t holder = lane - lane % kLanesPerRow + neighbour, k = tile_column(holder, i);
      const Floats<2> left[2] = {first_pair_of(a.row[0], holder), first_pair_of(a.row[1], holder)};
#pragma unroll
      for (int j = 0; j < N / kLanesPerRow; j += 2) {
        const uint32_t n = tile_column(lane, j);
        const Floats<2> first = Transposed ? pair_at(b, n, k) : pair_at(b, k, n);
        const Floats<2> second = Transposed ? pair_at(b, n + 1, k) : pair_at(b, k + 1, n);
        const float b01 = Transposed ? second.at[0] : first.at[1], b10 = Transposed ? first.at[1] : second.at[0];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const float a0 = left[r].at[0], a1 = left[r].at[1];
          c.row[r].at[j] = jk::fma(a1, b10, jk::fma(a0, first.at[0], c.row[r].at[j]));
          c.row[r].at[j + 1] = jk::fma(a1, second.at[1], jk::fma(a0, b01, c.row[r].at[j + 1]));
        }
      }
    }
    a = {{drop_first_pair(a.row[0]), drop_first_pair(a.row[1])}};
  }
  return c;
}

template <typename Scalar, int Rows, int Columns>
JK_INLINE Fragment<Scalar, Rows> transposed_by_elements(Shared<SharedTile<Scalar, Rows, Columns>> tile,
                                                        uint32_t first_column, uint32_t lane) {
  Accumulator<Rows> values;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const uint32_t column = first_column + tile_row(lane, r);
#pragma unroll
    for (int i = 0; i < Rows / kLanesPerRow; ++i) {
      const Floats<2> pair = pair_at(tile, tile_column(lane, i), column & ~1u);
      values.row[r].at[i] = column % 2 ? pair.at[1] : pair.at[0];
    }
  }
  return narrow<Scalar>(values);
}

#ifdef JK_TENSOR_CORES

// One instruction, on columns `8 * block` to `8 * block + 7` of `c`.
template <typename Scalar, int N>
JK_INLINE void mma_into(Accumulator<N>& c, int block, uint4 a, uint2 b) {
  float *upper = c.row[0].at + 2 * block, *lower = c.row[1].at + 2 * block;
  const Floats<4> sum = ptx::mma<Scalar>({{upper[0], upper[1], lower[0], lower[1]}}, a, b);
  upper[0] = sum.at[0], upper[1] = sum.at[1], lower[0] = sum.at[2], lower[1] = sum.at[3];
}

// fp16 and bf16. One ldmatrix brings a 16x16 block of `b`, as the operands of two instructions.
template <bool Transposed, typename Scalar, int N, int K, typename Tile>
JK_INLINE Accumulator<N> mma_by_tensor_cores(Accumulator<N> c, Fragment<Scalar, K> a, Tile b, uint32_t lane) {
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
    const uint4 left = {a.row[0].at[2 * k], a.row[1].at[2 * k], a.row[0].at[2 * k + 1], a.row[1].at[2 * k + 1]};
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      const uint32_t n0 = 16 * n + lane / 16 * 8, k0 = 16 * k + lane / 8 % 2 * 8;  // of this lane's 8x8 matrix
      const uint4 right = Transposed ? ptx::ldmatrix<false>(&b->words[n0 + lane % 8][k0 / 2])
                                     : ptx::ldmatrix<true>(&b->words[k0 + lane % 8][n0 / 2]);
      mma_into<Scalar>(c, 2 * n, left, {right.x, right.y});
      mma_into<Scalar>(c, 2 * n + 1, left, {right.z, right.w});
    }
  }
  return c;
}

// TF32. The instruction expects columns t and t + 4 of `a` in a lane that holds 2t and 2t + 1. Taking the rows of `b`
// in the same order leaves the sum as it is.
template <bool Transposed, int N, int K, typename Tile>
JK_INLINE Accumulator<N> mma_by_tensor_cores(Accumulator<N> c, Fragment<float, K> a, Tile b, uint32_t lane) {
  using ptx::round_to_tf32;
#pragma unroll
  for (int i = 0; i < K / kLanesPerRow; i += 2) {
    const uint4 left = {round_to_tf32(a.row[0].at[i]), round_to_tf32(a.row[1].at[i]),
                        round_to_tf32(a.row[0].at[i + 1]), round_to_tf32(a.row[1].at[i + 1])};
#pragma unroll
    for (int block = 0; block < N / 8; ++block) {
      const uint32_t k = tile_column(lane, i), n = 8 * block + lane / kLanesPerRow;
      const uint2 right = Transposed ? uint2{b->words[n][k], b->words[n][k + 1]}
                                     : uint2{b->words[k][n], b->words[k + 1][n]};
      mma_into<float>(c, block, left, {round_to_tf32(right.x), round_to_tf32(right.y)});
    }
  }
  return c;
}

template <typename Scalar, int Rows, int Columns>
JK_INLINE Fragment<Scalar, Rows> transposed_by_ldmatrix(const SharedTile<Scalar, Rows, Columns>* tile,
                                                        uint32_t first_column, uint32_t lane) {
  Fragment<Scalar, Rows> a = {};
#pragma unroll
  for (int k = 0; k < Rows / 16; ++k) {
    const uint32_t row = 16 * k + lane / 16 * 8 + lane % 8, column = first_column + lane / 8 % 2 * 8;
    const uint4 m = ptx::ldmatrix<true>(&tile->words[row][column / 2]);
    a.row[0].at[2 * k] = m.x, a.row[1].at[2 * k] = m.y, a.row[0].at[2 * k + 1] = m.z, a.row[1].at[2 * k + 1] = m.w;
  }
  return a;
}

#endif

template <bool Transposed, typename Scalar, int N, int K, typename Tile>
JK_INLINE Accumulator<N> mma(Accumulator<N> c, Fragment<Scalar, K> a, Tile b, uint32_t lane, bool allow_tf32) {
  JK_EXPECT(jk::emulator::is_in_whole_group(kLanes), "the block ends inside the warp that multiplies tiles");
#ifdef JK_TENSOR_CORES
  if (sizeof(Scalar) == 2 || allow_tf32) return mma_by_tensor_cores<Transposed>(c, a, b, lane);
#endif
  return mma_by_fma<Transposed>(c, a, b, lane);
}

}  // namespace detail

// 16 columns of a shared tile, as the rows of a left operand. All `kLanes` lanes must call it.
template <typename Scalar, int Rows, int Columns>
JK_INLINE Fragment<Scalar, Rows> load_transposed(Shared<SharedTile<Scalar, Rows, Columns>> tile, uint32_t first_column,
                                                 uint32_t lane) {
#ifdef JK_TENSOR_CORES
  if (sizeof(Scalar) == 2) return detail::transposed_by_ldmatrix(tile, first_column, lane);
#endif
  return detail::transposed_by_elements(tile, first_column, lane);
}

// c + a @ b. All `kLanes` lanes must call it, each with its own index. fp32 uses tensor cores only with `allow_tf32`.
template <typename Scalar, int N, int K>
JK_INLINE Accumulator<N> mma(Accumulator<N> c, Fragment<Scalar, K> a, Shared<SharedTile<Scalar, K, N>> b, uint32_t lane,
                             bool allow_tf32 = false) {
  return detail::mma<false>(c, a, b, lane, allow_tf32);
}

// c + a @ b.T, likewise.
template <typename Scalar, int N, int K>
JK_INLINE Accumulator<N> mma_transposed(Accumulator<N> c, Fragment<Scalar, K> a, Shared<SharedTile<Scalar, N, K>> b,
                                        uint32_t lane, bool allow_tf32 = false) {
  return detail::mma<true>(c, a, b, lane, allow_tf32);
}

}  // namespace jk
