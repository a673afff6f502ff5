// Sums along dims, and the operators that are made of them. A sum is added up in fp64, in an order
// that depends only on the shape, and is rounded once.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/sum.h>
#include <torch/library.h>

#include <array>

#include "worker/engine/kernels/lanes.h"
#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/reals.h"

namespace lockstep {
namespace {

using at::Tensor;

// Sums [outer, length, inner] along its middle dim.
template <typename Real>
void SumMiddle(const Real* values, int64_t outer, int64_t length, int64_t inner, double* sums) {
  constexpr int64_t kColumns = 128;
  const int64_t strips = (inner + kColumns - 1) / kColumns;
  InParallel(outer * strips, length * std::min(inner, kColumns), [=](int64_t begin, int64_t end) {
    Vectorised([=] {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task % strips * kColumns;
        const Real* from = values + task / strips * length * inner + column;
        double* to = sums + task / strips * inner + column;
        if (inner == 1) {
          *to = SumByLanes<double>(length, [=](int64_t i) { return from[i]; });
          continue;
        }
        const int64_t columns = std::min(kColumns, inner - column);
        std::array<double, kColumns> own = {};
        for (int64_t i = 0; i < length; ++i) {
          for (int64_t j = 0; j < columns; ++j) own[j] += from[i * inner + j];
        }
        std::copy_n(own.begin(), columns, to);
      }
    });
  });
}

struct Sums {
  Tensor values;  // In fp64.
  int64_t terms;  // Of each sum.
};

// No dims stand for all of them.
Sums SumsAlong(const Tensor& x, at::OptionalIntArrayRef dims, bool keeps_dims) {
  const auto is_summed =
      at::dim_list_to_bitset(dims && !dims->empty() ? dims : std::nullopt, x.dim());
  std::vector<int64_t> shape;
  // The summed dims are moved next to the last of them, which mostly moves nothing.
  std::array<std::vector<int64_t>, 3> groups;
  std::array<int64_t, 3> sizes = {1, 1, 1};
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (keeps_dims || !is_summed[dim]) shape.push_back(is_summed[dim] ? 1 : x.size(dim));
    const size_t group = is_summed[dim] ? 1 : (is_summed >> dim).any() ? 0 : 2;
    groups[group].push_back(dim);
    sizes[group] *= x.size(dim);
  }
  std::vector<int64_t> order;
  for (const std::vector<int64_t>& group : groups)
    order.insert(order.end(), group.begin(), group.end());
  const Tensor values = Widened(x).permute(order).contiguous();
  const Tensor sums = at::empty(shape, x.options().dtype(at::kDouble));
  WithRealOf(values, [&]<typename Real>(Real) {
    SumMiddle(values.const_data_ptr<Real>(), sizes[0], sizes[1], sizes[2], sums.data_ptr<double>());
  });
  return {sums, sizes[1]};
}

Tensor SumOperator(const Tensor& x, at::OptionalIntArrayRef dims, bool keeps_dims,
                   std::optional<at::ScalarType> given) {
  const at::ScalarType dtype = given.value_or(x.scalar_type());
  if (c10::isFloatingType(dtype)) return SumsAlong(x.to(dtype), dims, keeps_dims).values.to(dtype);
  const StockScope stock;
  return at::sum(x, dims, keeps_dims, given);
}

Tensor MeanOperator(const Tensor& x, at::OptionalIntArrayRef dims, bool keeps_dims,
                    std::optional<at::ScalarType> given) {
  const at::ScalarType dtype = given.value_or(x.scalar_type());
  const Sums sums = SumsAlong(x.to(dtype), dims, keeps_dims);
  return sums.values.div_(sums.terms).to(dtype);
}

Tensor Variance(const Tensor& x, at::OptionalIntArrayRef dims,
                const std::optional<at::Scalar>& correction, bool keeps_dims) {
  const Tensor wide = x.to(at::kDouble);
  const Sums squares =
      SumsAlong(wide.sub(wide.mean(dims, /*keepdim=*/true)).square(), dims, keeps_dims);
  const double degrees = static_cast<double>(squares.terms) - correction.value_or(1).toDouble();
  return squares.values.div_(std::max(degrees, 0.0)).to(x.scalar_type());
}

Tensor EuclideanNorm(const Tensor& x, const at::Scalar& order, at::OptionalIntArrayRef dims,
                     bool keeps_dims, std::optional<at::ScalarType> given) {
  TORCH_CHECK(order.equal(2), "a norm of the order ", order,
              " has no portable kernel; give the job `arithmetic: vendor`");
  return SumsAlong(x.to(at::kDouble).square(), dims, keeps_dims)
      .values.sqrt()
      .to(given.value_or(x.scalar_type()));
}

Tensor LogSumExp(const Tensor& x, at::IntArrayRef dims, bool keeps_dims) {
  const at::ScalarType dtype =
      x.is_floating_point() ? x.scalar_type() : c10::get_default_dtype_as_scalartype();
  const Tensor wide = Widened(x, dtype);
  if (x.numel() == 0) return wide.sum(dims, keeps_dims).log().to(dtype);
  Tensor peaks = wide.amax(dims, /*keepdim=*/true);
  peaks = peaks.masked_fill(peaks.isinf(), 0);
  const Tensor sums = SumsAlong(wide.sub(peaks).exp(), dims, keeps_dims).values;
  return sums.log().add_(peaks.reshape(sums.sizes())).to(dtype);
}

TORCH_LIBRARY_IMPL(aten, PORTABLE_KEY, library) {
  library.impl("sum.dim_IntList", SumOperator);
  library.impl("mean.dim", MeanOperator);
  library.impl("var.correction", Variance);
  library.impl("linalg_vector_norm", EuclideanNorm);
  library.impl("logsumexp", LogSumExp);
  // Only a stable sort has one answer for equal elements.
  library.impl("sort.stable", [](const Tensor& x, std::optional<bool>, int64_t dim, bool descends) {
    const StockScope stock;
    return at::sort(x, /*stable=*/std::optional(true), dim, descends);
  });
}

}  // namespace
}  // namespace lockstep
