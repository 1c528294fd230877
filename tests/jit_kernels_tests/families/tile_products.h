// out = (a @ b.T) @ c + b[:, 16:].T @ c, by one warp: (16, 32), (48, 32) and (48, 16), all given in fp32.
#include "tile.h"

template <typename Scalar, int Columns>
JK_INLINE jk::Fragment<Scalar, Columns> read(jk::Global<const float> rows, uint32_t lane) {
  jk::Accumulator<Columns> values;
  for (int r = 0; r < 2; ++r) {
    for (int i = 0; i < Columns / 4; ++i) {
      values.row[r].at[i] = rows[jk::tile_row(lane, r) * Columns + jk::tile_column(lane, i)];
    }
  }
  return jk::narrow<Scalar>(values);
}

template <typename Scalar>
JK_INLINE void three_products(jk::Global<const float> a, jk::Global<const float> b, jk::Global<const float> c,
                            jk::Global<float> out, bool allow_tf32, jk::Shared<jk::SharedTile<Scalar, 48, 32>> b_tile,
                            jk::Shared<jk::SharedTile<Scalar, 48, 16>> c_tile, uint32_t lane) {
  for (int row = 0; row < 48; row += jk::kTileRows) {
    jk::store(b_tile, row, read<Scalar, 32>(b + row * 32, lane), lane);
    jk::store(c_tile, row, read<Scalar, 16>(c + row * 16, lane), lane);
  }
  jk::barrier();
  const auto first = jk::mma_transposed(jk::Accumulator<48>{}, read<Scalar, 32>(a, lane), b_tile, lane, allow_tf32);
  const auto second = jk::mma(jk::Accumulator<16>{}, jk::narrow<Scalar>(first), c_tile, lane, allow_tf32);
  const auto third = jk::mma(second, jk::load_transposed(b_tile, 16, lane), c_tile, lane, allow_tf32);
  for (int r = 0; r < 2; ++r) {
    for (int i = 0; i < 4; ++i) out[jk::tile_row(lane, r) * 16 + jk::tile_column(lane, i)] = third.row[r].at[i];
  }
}
