// A tile of attention scores, a block to a row. Rows are padded to whole packs, and all buffers share that pitch.
#pragma once

#include "divisor.h"
#include "rows.h"
#include "sums.h"

JK_CONSTANT int kPack = 8;

enum class Masking : uint32_t { kNone, kBoolean, kAdditive };

struct Tile {
  jk::Layout mask;  // a place in it is (0, head, row)
  jk::Divisor<uint32_t> rows;
  uint32_t all_rows;  // heads × rows
  uint32_t keys, pitch;
  int32_t diagonal;  // row i sees the keys up to i + diagonal
  Masking masking;
  jk::Dtype dtype;  // of the results
  float scale;
};

// `Packed` is for no mask, or one whose rows are dense, aligned, and whole packs long.
template <bool Packed>
struct Scores {
  jk::Global<const float> products;
  jk::Global<const void> mask;
  int64_t first, mask_first;
  uint32_t visible;  // keys

  JK_INLINE jk::Floats<kPack> fetch(uint32_t column) const {
    return column < visible ? jk::widen(jk::load<kPack>(products + first + column)) : jk::Floats<kPack>{};
  }

  // Scaled and masked: -inf for a key that is hidden, or past the last. Backward must get the very same bits, since
  // a mask's huge negative number leaves no others.
  JK_INLINE jk::Floats<kPack> logits(jk::Floats<kPack> pack, uint32_t column, jk::Uniform<Tile> tile) const {
    jk::Floats<kPack> bias = {};
    if (tile.masking != Masking::kNone && column < visible) {
      bias = Packed ? packed_bias(column, tile) : gathered_bias(column, tile);
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      pack.at[i] = column + i < visible ? jk::fused(pack.at[i], tile.scale, bias.at[i]) : -jk::infinity();
    }
    return pack;
  }

  JK_INLINE jk::Floats<kPack> packed_bias(uint32_t column, jk::Uniform<Tile> tile) const {
    if (tile.masking == Masking::kAdditive) return jk::load<kPack>(mask, mask_first + column, tile.mask.dtype);
    const jk::Words<uint8_t, kPack> flags = jk::load<kPack>(flags_at(column));
    jk::Floats<kPack> bias;
#pragma unroll
    for (int i = 0; i < kPack; ++i) bias.at[i] = flags.at[i / 4] >> i % 4 * 8 & 0xff ? 0.0f : -jk::infinity();
    return bias;
  }

  JK_INLINE jk::Floats<kPack> gathered_bias(uint32_t column, jk::Uniform<Tile> tile) const {
    jk::Floats<kPack> bias;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int64_t at = (column + i < visible ? column + i : column) * tile.mask.step;
      if (tile.masking == Masking::kAdditive) bias.at[i] = jk::load_one(mask, mask_first + at, tile.mask.dtype);
      else bias.at[i] = *flags_at(at) ? 0.0f : -jk::infinity();
    }
    return bias;
  }

  JK_INLINE jk::Global<const uint8_t> flags_at(int64_t offset) const {
    return static_cast<jk::Global<const uint8_t>>(mask) + mask_first + offset;
  }
};

template <bool Packed>
JK_INLINE Scores<Packed> scores_of(uint32_t number, jk::Global<const float> products, jk::Global<const void> mask,
                                   jk::Uniform<Tile> tile) {
  uint32_t head = number;
  const uint32_t row = jk::take_digit(head, tile.rows);
  const int64_t seen = int64_t(row) + tile.diagonal + 1;
  const uint32_t visible = seen < 0 ? 0 : seen < tile.keys ? uint32_t(seen) : tile.keys;
  return {products, mask, int64_t(number) * tile.pitch, jk::start(tile.mask, jk::Place{0, head, row}), visible};
}

// A row that is all masked has no largest logit, and gets weights of zero.
JK_INLINE jk::Floats<kPack> exponentials(jk::Floats<kPack> logits, float largest) {
  const float shift = largest == -jk::infinity() ? 0.0f : largest;
#pragma unroll
  for (int i = 0; i < kPack; ++i) logits.at[i] = jk::exp_of(logits.at[i] - shift);
  return logits;
}
