// Matrix products, and the operators that are made of them.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/loops/panels.h"
#include "worker/engine/portable/loops/product.h"
#include "worker/engine/portable/reals.h"

namespace lockstep {
namespace {

using at::Tensor;

// Returns matrices that are row-major or column-major, by a copy if need be.
Tensor AsMatrices(const Tensor& x) {
  const Tensor wide = Widened(x);
  return wide.stride(-1) == 1 || wide.stride(-2) == 1 ? wide : wide.contiguous();
}

template <typename Real>
MatrixView<Real> MatrixAt(const Tensor& matrices, int64_t index) {
  return {matrices.const_data_ptr<Real>() + (matrices.dim() == 3 ? index * matrices.stride(0) : 0),
          matrices.stride(-2), matrices.stride(-1)};
}

// Computes one of `parts` of the result. Where a product is split changes no bit.
template <typename Real>
void MultiplyPart(Product<Real> product, int64_t part, int64_t parts) {
  const bool by_rows = product.rows >= product.columns;
  int64_t& length = by_rows ? product.rows : product.columns;
  const int64_t step = RoundUp((length + parts - 1) / parts, by_rows ? 1 : kPanel<Real>);
  const int64_t begin = part * step;
  length = std::min(step, length - begin);
  if (length <= 0) return;
  product.left = product.left.From(by_rows ? begin : 0, 0);
  product.right = product.right.From(0, by_rows ? 0 : begin);
  product.result += by_rows ? begin * product.result_stride : begin;
  Multiply(product);
}

// All three tensors are matrices, or stacks of them. `result` is wide and contiguous.
void MultiplyInto(const Tensor& result, const Tensor& left, const Tensor& right, bool adds) {
  // A vector unit does about this many multiply-adds in the time that it maps one element.
  constexpr int64_t kMultiplyAddsPerElement = 32;
  const int64_t depth = left.size(-1);
  if (depth == 0 && !adds) result.zero_();
  if (depth == 0 || result.numel() == 0) return;
  const int64_t count = result.dim() == 3 ? result.size(0) : 1;
  const int64_t size = result.numel() / count;
  const int64_t cost = size * depth / kMultiplyAddsPerElement;
  const int64_t parts = std::clamp<int64_t>(cost / kElementsPerThread, 1,
                                            (at::get_num_threads() + count - 1) / count);
  const Tensor lefts = AsMatrices(left);
  const Tensor rights = AsMatrices(right);
  WithRealOf(result, [&]<typename Real>(Real) {
    InParallel(count * parts, cost / parts, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t index = task / parts;
        MultiplyPart<Real>({result.size(-2), result.size(-1), depth, MatrixAt<Real>(lefts, index),
                            MatrixAt<Real>(rights, index), result.data_ptr<Real>() + index * size,
                            result.size(-1), adds},
                           task % parts, parts);
      }
    });
  });
}

Tensor EmptyProduct(const Tensor& left, const Tensor& right, int64_t dims) {
  TORCH_CHECK(left.dim() == dims && right.dim() == dims && left.size(-1) == right.size(-2) &&
                  (dims == 2 || left.size(0) == right.size(0)),
              "matrices of the shapes ", left.sizes(), " and ", right.sizes(),
              " cannot be multiplied");
  TORCH_CHECK(left.dtype() == right.dtype(), "the matrices of a product have the dtypes ",
              left.dtype(), " and ", right.dtype());
  std::vector<int64_t> shape = left.sizes().vec();
  shape.back() = right.size(-1);
  return at::empty(shape, left.options().dtype(at::toOpMathType(left.scalar_type())));
}

template <int kDims>
Tensor MatrixProduct(const Tensor& left, const Tensor& right) {
  if (!left.is_floating_point()) {
    const StockScope stock;
    return kDims == 2 ? at::mm(left, right) : at::bmm(left, right);
  }
  const Tensor result = EmptyProduct(left, right, kDims);
  MultiplyInto(result, left, right, /*adds=*/false);
  return result.to(left.scalar_type());
}

// Whether MultiplyInto can write the product of two matrices to `result`.
bool TakesProduct(const Tensor& result, const Tensor& left, const Tensor& right) {
  return result.is_contiguous() && left.dim() == 2 && right.dim() == 2 &&
         result.sizes() == at::IntArrayRef{left.size(0), right.size(1)} &&
         left.size(1) == right.size(0) && result.scalar_type() == at::kFloat &&
         left.dtype() == result.dtype() && right.dtype() == result.dtype();
}

Tensor& ProductInPlace(const Tensor& left, const Tensor& right, Tensor& result) {
  if (!TakesProduct(result, left, right)) return result.copy_(MatrixProduct<2>(left, right));
  MultiplyInto(result, left, right, /*adds=*/false);
  return result;
}

// Returns beta × start + alpha × left × right.
template <int kDims>
Tensor ProductPlus(const Tensor& start, const Tensor& left, const Tensor& right,
                   const at::Scalar& beta, const at::Scalar& alpha) {
  if (!left.is_floating_point()) {
    const StockScope stock;
    return kDims == 2 ? at::addmm(start, left, right, beta, alpha)
                      : at::baddbmm(start, left, right, beta, alpha);
  }
  const Tensor result = EmptyProduct(left, right, kDims);
  const bool is_plain = beta.equal(1) && alpha.equal(1);
  if (is_plain) result.copy_(start);
  MultiplyInto(result, left, right, /*adds=*/is_plain);
  if (!alpha.equal(1)) result.mul_(alpha);
  // With a beta of 0, `start` may hold anything.
  if (!is_plain && !beta.equal(0)) result.add_(Widened(start), beta);
  return result.to(left.scalar_type());
}

// The sum may be as large as a model's embedding, so the usual case makes no copy of it.
Tensor& AddProductTo(Tensor& sum, const Tensor& left, const Tensor& right, const at::Scalar& beta,
                     const at::Scalar& alpha) {
  if (!TakesProduct(sum, left, right) || !beta.equal(1) || !alpha.equal(1))
    return sum.copy_(ProductPlus<2>(sum, left, right, beta, alpha));
  MultiplyInto(sum, left, right, /*adds=*/true);
  return sum;
}

// Solves by substitution, for the small triangles of linear attention.
Tensor SolveTriangular(const Tensor& triangle, const Tensor& sides, bool is_upper, bool is_left,
                       bool has_unit_diagonal) {
  if (!is_left)
    return SolveTriangular(triangle.mT(), sides.mT(), !is_upper, true, has_unit_diagonal).mT();
  const int64_t size = triangle.size(-1);
  TORCH_CHECK(triangle.dim() >= 2 && sides.dim() >= 2 && triangle.size(-2) == size &&
                  sides.size(-2) == size,
              "a triangle of the shape ", triangle.sizes(), " does not fit ", sides.sizes());
  std::vector<int64_t> shape = at::infer_size(triangle.sizes().slice(0, triangle.dim() - 2),
                                              sides.sizes().slice(0, sides.dim() - 2));
  shape.insert(shape.end(), {size, size});
  const Tensor factors = Widened(triangle).expand(shape).contiguous();
  const int64_t width = shape.back() = sides.size(-1);
  const Tensor result = at::empty(shape, factors.options()).copy_(sides);
  if (result.numel() == 0) return result.to(sides.scalar_type());
  WithRealOf(result, [&]<typename Real>(Real) {
    const auto solve = [=](const Real* matrix, Real* rows) {
      for (int64_t done = 0; done < size; ++done) {
        const int64_t i = is_upper ? size - 1 - done : done;
        Real* row = rows + i * width;
        for (int64_t k = is_upper ? i + 1 : 0; k < (is_upper ? size : i); ++k) {
          const Real factor = matrix[i * size + k];
          for (int64_t j = 0; j < width; ++j) row[j] -= factor * rows[k * width + j];
        }
        for (int64_t j = 0; j < width && !has_unit_diagonal; ++j) row[j] /= matrix[i * size + i];
      }
    };
    InParallel(result.numel() / (size * width), size * width, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Real* matrix = factors.const_data_ptr<Real>() + index * size * size;
        Real* rows = result.data_ptr<Real>() + index * size * width;
        Vectorised([=] { solve(matrix, rows); });
      }
    });
  });
  return result.to(sides.scalar_type());
}

TORCH_LIBRARY_IMPL(aten, PORTABLE_KEY, library) {
  library.impl("mm", MatrixProduct<2>);
  library.impl("mm.out", ProductInPlace);
  library.impl("bmm", MatrixProduct<3>);
  library.impl("addmm", ProductPlus<2>);
  library.impl("addmm_", AddProductTo);
  library.impl("baddbmm", ProductPlus<3>);
  library.impl("mv", [](const Tensor& matrix, const Tensor& vector) {
    return MatrixProduct<2>(matrix, vector.unsqueeze(1)).squeeze(1);
  });
  library.impl("dot", [](const Tensor& left, const Tensor& right) {
    return MatrixProduct<2>(left.unsqueeze(0), right.unsqueeze(1)).squeeze();
  });
  library.impl("linalg_solve_triangular", SolveTriangular);
}

}  // namespace
}  // namespace lockstep
