// What follows the attention or the MLP of a diffusion transformer, in one pass over a row:
//
//   sum = x + gate * b                          b is the branch, or its RMS norm
//   y = norm(sum) * (1 + scale) + shift         optional; of the sum as it is stored
//
// Rows are (batch, 0, token), and all are dense and aligned to 16 bytes. The results are contiguous.
#pragma once

#include "backward.h"

struct GatedParams {
  jk::Layout x, branch, gate, scale, shift;  // in backward, x is the sum
  jk::Layout dsum, dy;
  NormParams norm;
  uint32_t tokens, has_norm, norms_branch, needs_param_grads;
  float branch_eps;
  int64_t partials_stride;  // from those of dgate to those of dscale, and on to dshift's
};

template <int Packs>
struct RowFloats {
  jk::Floats<kPack> packs[Packs];
};

template <int Packs, typename Scalar>
JK_INLINE RowFloats<Packs> load_widened(jk::Global<const Scalar> row, uint32_t width, jk::FastBlock block) {
  const RowFragment<Scalar, Packs> fragment = load_fragment<Packs>(row, width, block);
  RowFloats<Packs> values;
#pragma unroll
  for (int p = 0; p < Packs; ++p) values.packs[p] = jk::widen(fragment.packs[p]);
  return values;
}

// Rows share these, so they come from the cache, and a branch on their dtype costs less than an instance for each.
template <int Packs>
JK_INLINE RowFloats<Packs> load_modulation(jk::Global<const void> data, jk::Uniform<jk::Layout> layout,
                                           jk::RowIndex row_index, uint32_t width, jk::FastBlock block) {
  const int64_t offset = jk::row_offset(layout, row_index);
  if (layout.dtype == jk::Dtype::kBFloat16)
    return load_widened<Packs>(static_cast<jk::Global<const jk::bfloat16>>(data) + offset, width, block);
  if (layout.dtype == jk::Dtype::kFloat16)
    return load_widened<Packs>(static_cast<jk::Global<const jk::float16>>(data) + offset, width, block);
  return load_widened<Packs>(static_cast<jk::Global<const float>>(data) + offset, width, block);
}

template <typename Scalar, int Packs>
JK_INLINE float variance_of(RowFragment<Scalar, Packs> x, Mean mean, jk::Uniform<NormParams> norm,
                            jk::Local<jk::FastBlock> block) {
  float sum = 0;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const jk::Floats<kPack> values = jk::widen(x.packs[p]);
    float pack_sum = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack_sum += mean.deviation(values.at[i]) * mean.deviation(values.at[i]);
    if (column_of(p, block) < norm.width) sum += pack_sum;
  }
  return block.sum(sum) * norm.inv_width;
}

// One block takes one row.
template <int Packs, typename Scalar>
JK_INLINE void gated_forward_row(jk::Global<const Scalar> x, jk::Global<const Scalar> branch,
                                 jk::Global<const void> gate, jk::Global<const void> scale,
                                 jk::Global<const void> shift, jk::Global<Scalar> sum, jk::Global<Scalar> y,
                                 jk::Uniform<GatedParams> params, jk::FastBlock block) {
  const jk::RowIndex row_index = first_row_of(block.index, params.norm);
  const uint32_t width = params.norm.width;
  const int64_t first = int64_t(block.index) * width;
  RowFragment<Scalar, Packs> xs = load_fragment<Packs>(x + jk::row_offset(params.x, row_index), width, block);
  const auto branches = load_fragment<Packs>(branch + jk::row_offset(params.branch, row_index), width, block);
  const RowFloats<Packs> gates = load_modulation<Packs>(gate, params.gate, row_index, width, block);
  const float branch_rstd =
      params.norms_branch ? jk::rsqrt_of(variance_of(branches, Mean{}, params.norm, block) + params.branch_eps) : 1.0f;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const jk::Floats<kPack> branch_values = jk::widen(branches.packs[p]);
    jk::Floats<kPack> values = jk::widen(xs.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      values.at[i] = jk::fma(gates.packs[p].at[i], branch_values.at[i] * branch_rstd, values.at[i]);
    }
    xs.packs[p] = jk::narrow<Scalar>(values);
    if (column_of(p, block) < width) jk::store(sum + first + column_of(p, block), xs.packs[p]);
  }
  if (!params.has_norm) return;

  const Mean mean = params.norm.centred ? mean_of(xs, sizeof(Scalar) == 4, params.norm, block) : Mean{};
  const float rstd = jk::rsqrt_of(variance_of(xs, mean, params.norm, block) + params.norm.eps);
  const RowFloats<Packs> scales = load_modulation<Packs>(scale, params.scale, row_index, width, block);
  const RowFloats<Packs> shifts = load_modulation<Packs>(shift, params.shift, row_index, width, block);
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    jk::Floats<kPack> values = jk::widen(xs.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      values.at[i] = mean.deviation(values.at[i]) * (rstd * scales.packs[p].at[i] + rstd) + shifts.packs[p].at[i];
    }
    if (column_of(p, block) < width) jk::store(y + first + column_of(p, block), jk::narrow<Scalar>(values));
  }
}

// The statistics of backward.h's formula, for a row `x` whose normalised values have the gradient `g`.
template <typename Scalar, int Packs>
JK_INLINE jk::Floats<3> sums_for_gradient(RowFragment<Scalar, Packs> x, Mean mean, RowFloats<Packs> g, uint32_t width,
                                          jk::Local<jk::FastBlock> block) {
  jk::Floats<3> sums = {};
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, block) >= width) continue;
    const jk::Floats<kPack> values = jk::widen(x.packs[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) accumulate(sums, mean.deviation(values.at[i]), g.packs[p].at[i]);
  }
  return block.sum(sums);
}

// With dx = dsum + the norm's gradient: dbranch is that of gate * dx, and dgate = sum of dx * b. Without a norm, dx is
// dsum, and is not written. A block takes several rows of one sample, and writes a row of each of the partial sums.
template <int Packs, typename Scalar>
JK_INLINE void gated_backward_rows(jk::Global<const Scalar> sum, jk::Global<const Scalar> branch,
                                   jk::Global<const void> gate, jk::Global<const void> scale,
                                   jk::Global<const Scalar> dsum, jk::Global<const Scalar> dy, jk::Global<Scalar> dx,
                                   jk::Global<Scalar> dbranch, jk::Global<float> partials,
                                   jk::Uniform<GatedParams> params, jk::FastBlock block) {
  jk::RowIndex row_index = first_row_of(block.index, params.norm);
  const uint32_t width = params.norm.width;
  RowFloats<Packs> gate_sums = {}, scale_sums = {}, shift_sums = {};
  // The sums leave room for few blocks, so these two are fetched a row ahead. Without a norm, the host passes the
  // branch and dsum in their place. Loads return in order, so those from the cache come before those from memory.
  auto xs = load_fragment<Packs>(sum + jk::row_offset(params.x, row_index), width, block);
  auto dys = load_fragment<Packs>(dy + jk::row_offset(params.dy, row_index), width, block);

  for (; row_index.inner < params.tokens; row_index.inner += params.norm.inner.value) {
    const int64_t first = (int64_t(row_index.outer) * params.tokens + row_index.inner) * width;
    RowFragment<Scalar, Packs> branches = xs, dxs = dys;
    if (params.has_norm) {
      RowFloats<Packs> g = load_modulation<Packs>(scale, params.scale, row_index, width, block);
      dxs = load_fragment<Packs>(dsum + jk::row_offset(params.dsum, row_index), width, block);
      branches = load_fragment<Packs>(branch + jk::row_offset(params.branch, row_index), width, block);
      const Mean mean = params.norm.centred ? mean_of(xs, sizeof(Scalar) == 4, params.norm, block) : Mean{};
#pragma unroll
      for (int p = 0; p < Packs; ++p) {
        const jk::Floats<kPack> dy_values = jk::widen(dys.packs[p]);
#pragma unroll
        for (int i = 0; i < kPack; ++i) g.packs[p].at[i] = dy_values.at[i] * g.packs[p].at[i] + dy_values.at[i];
      }
      const GradTerms terms = grad_terms(sums_for_gradient(xs, mean, g, width, block), params.norm);
#pragma unroll
      for (int p = 0; p < Packs; ++p) {
        if (column_of(p, block) >= width) continue;
        const jk::Floats<kPack> values = jk::widen(xs.packs[p]), dy_values = jk::widen(dys.packs[p]);
        jk::Floats<kPack> dx_values = jk::widen(dxs.packs[p]);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const float n = mean.deviation(values.at[i]) * terms.rstd;
          dx_values.at[i] += terms.dx(g.packs[p].at[i], n);
          scale_sums.packs[p].at[i] += dy_values.at[i] * n, shift_sums.packs[p].at[i] += dy_values.at[i];
        }
        dxs.packs[p] = jk::narrow<Scalar>(dx_values);
        jk::store(dx + first + column_of(p, block), dxs.packs[p]);
      }
    }

    RowFloats<Packs> g = load_modulation<Packs>(gate, params.gate, row_index, width, block);
    const jk::RowIndex next = {row_index.outer, 0, row_index.inner + params.norm.inner.value};
    if (next.inner < params.tokens) {
      xs = load_fragment<Packs>(sum + jk::row_offset(params.x, next), width, block);
      dys = load_fragment<Packs>(dy + jk::row_offset(params.dy, next), width, block);
    }
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      const jk::Floats<kPack> dx_values = jk::widen(dxs.packs[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) g.packs[p].at[i] *= dx_values.at[i];
    }
    GradTerms terms = {1, 0, 0};
    if (params.norms_branch) {
      const jk::Floats<3> sums = sums_for_gradient(branches, Mean{}, g, width, block);
      terms.rstd = jk::rsqrt_of(sums.at[0] * params.norm.inv_width + params.branch_eps);
      terms.mean_gn = sums.at[2] * params.norm.inv_width * terms.rstd;
    }
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      const jk::Floats<kPack> values = jk::widen(branches.packs[p]), dx_values = jk::widen(dxs.packs[p]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float b = values.at[i] * terms.rstd;
        if (params.norms_branch) g.packs[p].at[i] = terms.dx(g.packs[p].at[i], b);
        gate_sums.packs[p].at[i] += dx_values.at[i] * b;
      }
      if (column_of(p, block) < width) jk::store(dbranch + first + column_of(p, block), jk::narrow<Scalar>(g.packs[p]));
    }
  }

#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (column_of(p, block) >= width || !params.needs_param_grads) continue;
    const jk::Global<float> own = partials + int64_t(block.index) * width + column_of(p, block);
    jk::store(own, jk::narrow<float>(gate_sums.packs[p]));
    if (!params.has_norm) continue;
    jk::store(own + params.partials_stride, jk::narrow<float>(scale_sums.packs[p]));
    jk::store(own + 2 * params.partials_stride, jk::narrow<float>(shift_sums.packs[p]));
  }
}
