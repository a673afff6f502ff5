// Softmax and layer norm, with their gradients. Each works on one row at a time.
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <limits>

#include "worker/engine/kernels/lanes.h"
#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/loops/functions.h"
#include "worker/engine/portable/reals.h"

namespace lockstep {
namespace {

using at::Tensor;

// Calls body(row) for each of `rows`, which have about `width` elements each.
template <typename Body>
void ForEachRow(int64_t rows, int64_t width, Body body) {
  InParallel(rows, width, [&](int64_t begin, int64_t end) {
    Vectorised([=] {
      for (int64_t row = begin; row < end; ++row) body(row);
    });
  });
}

// Calls formula(out, width, in...) for each line of the inputs along `dim`.
template <typename Formula, typename... More>
Tensor MapLines(int64_t dim, at::ScalarType dtype, Formula formula, const Tensor& first,
                const More&... more) {
  const auto as_rows = [&](const Tensor& x) {
    return Widened(x, first.scalar_type()).movedim(dim, -1).contiguous();
  };
  const auto map = [&](const Tensor& rows, const auto&... others) {
    Tensor result = at::empty_like(rows, at::MemoryFormat::Contiguous);
    const int64_t width = rows.dim() == 0 ? 1 : rows.size(-1);
    WithRealOf(result, [&]<typename Real>(Real) {
      ForEachRow(width == 0 ? 0 : rows.numel() / width, width,
                 [=, out = result.data_ptr<Real>(), in = rows.const_data_ptr<Real>(),
                  ... rest = others.template const_data_ptr<Real>()](int64_t row) {
                   formula(out + row * width, width, in + row * width, (rest + row * width)...);
                 });
    });
    return result;
  };
  return map(as_rows(first), as_rows(more)...).movedim(-1, dim).contiguous().to(dtype);
}

template <bool kIsLog>
Tensor Softmax(const Tensor& x, int64_t dim, bool widens) {
  const auto formula = []<typename Real>(Real* out, int64_t width, const Real* in) {
    const Real peak = ReduceByLanes(
        width, -std::numeric_limits<Real>::infinity(), [=](int64_t i) { return in[i]; },
        [](Real a, Real b) { return b > a ? b : a; });
    ForLanes(width, [=](int64_t i) { out[i] = Exponential(in[i] - peak); });
    const Real total = SumByLanes<Real>(width, [=](int64_t i) { return out[i]; });
    if constexpr (kIsLog) {
      const auto rest = static_cast<Real>(Log(total));
      ForLanes(width, [=](int64_t i) { out[i] = in[i] - peak - rest; });
    } else {
      ForLanes(width, [=](int64_t i) { out[i] /= total; });
    }
  };
  return MapLines(dim, widens ? at::kFloat : x.scalar_type(), formula, x);
}

template <bool kIsLog>
Tensor SoftmaxGradient(const Tensor& gradient, const Tensor& y, int64_t dim, at::ScalarType dtype) {
  const auto formula = []<typename Real>(Real* out, int64_t width, const Real* arriving,
                                         const Real* results) {
    const Real total = SumByLanes<Real>(
        width, [=](int64_t i) { return kIsLog ? arriving[i] : arriving[i] * results[i]; });
    ForLanes(width, [=](int64_t i) {
      out[i] = kIsLog ? arriving[i] - Exponential(results[i]) * total
                      : results[i] * (arriving[i] - total);
    });
  };
  return MapLines(dim, dtype == at::kHalf ? dtype : gradient.scalar_type(), formula, gradient, y);
}

// A layer norm's input as wide rows.
struct NormedRows {
  NormedRows(const Tensor& input, at::IntArrayRef normalised)
      : x(Widened(input).contiguous()), shape(normalised.vec()) {
    const int64_t leading = x.dim() - std::ssize(shape);
    TORCH_CHECK(!shape.empty() && leading >= 0 && x.sizes().slice(leading) == normalised,
                "a layer norm over ", normalised, " does not fit an input of ", x.sizes());
    rows = c10::multiply_integers(x.sizes().slice(0, leading));
    width = c10::multiply_integers(shape);
  }

  // Returns a weight or a bias, or one that is `absent` throughout.
  Tensor Vector(const std::optional<Tensor>& given, int absent) const {
    if (!given || !given->defined()) return x.new_full({width}, absent);
    TORCH_CHECK(given->sizes() == shape, "a layer norm over ", shape, " has a weight of ",
                given->sizes());
    return Widened(*given, x.scalar_type()).contiguous();
  }

  Tensor x;
  std::vector<int64_t> shape;
  int64_t rows;
  int64_t width;
};

// Also returns each row's mean, and the reciprocal of its standard deviation.
std::tuple<Tensor, Tensor, Tensor> LayerNorm(const Tensor& input, at::IntArrayRef normalised,
                                             const std::optional<Tensor>& weight,
                                             const std::optional<Tensor>& bias, double epsilon) {
  const NormedRows in(input, normalised);
  const Tensor gains = in.Vector(weight, 1);
  const Tensor shifts = in.Vector(bias, 0);
  std::vector<int64_t> of_rows = input.sizes().vec();
  std::fill(of_rows.end() - std::ssize(normalised), of_rows.end(), 1);
  const Tensor y = in.x.new_empty(input.sizes());
  const Tensor means = in.x.new_empty(of_rows);
  const Tensor scales = in.x.new_empty(of_rows);
  WithRealOf(y, [&]<typename Real>(Real) {
    const auto data = [](const Tensor& tensor) { return tensor.data_ptr<Real>(); };
    ForEachRow(in.rows, in.width,
               [width = in.width, epsilon = static_cast<Real>(epsilon), all = data(in.x),
                gain = data(gains), shift = data(shifts), out = data(y), mean_of = data(means),
                scale_of = data(scales)](int64_t row) {
                 const Real* x = all + row * width;
                 const auto count = static_cast<Real>(width);
                 const Real mean = SumByLanes<Real>(width, [=](int64_t i) { return x[i]; }) / count;
                 const Real squares = SumByLanes<Real>(
                     width, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
                 const Real scale = 1 / std::sqrt(squares / count + epsilon);
                 ForLanes(width, [=](int64_t i) {
                   out[row * width + i] = (x[i] - mean) * scale * gain[i] + shift[i];
                 });
                 mean_of[row] = mean;
                 scale_of[row] = scale;
               });
  });
  return {y.to(input.scalar_type()), means, scales};
}

// Computes a group of rows, and adds up their terms of the weight's and the bias's gradients.
template <typename Real>
struct LayerNormGradientRows {
  static constexpr int64_t kGroup = 32;

  void operator()(int64_t group) const {
    Real* const of_gains = sums + 2 * group * width;
    Real* const of_shifts = of_gains + width;
    const auto count = static_cast<Real>(width);
    for (int64_t row = group * kGroup; row < std::min(rows, (group + 1) * kGroup); ++row) {
      const Real* arriving = gradient + row * width;
      Real* out = of_x + row * width;
      const Real scale = scales[row];
      const auto normed = [=, in = x + row * width, mean = means[row]](int64_t i) {
        return (in[i] - mean) * scale;
      };
      const auto of_normed = [=, gain = gains](int64_t i) { return arriving[i] * gain[i]; };
      const Real level = SumByLanes<Real>(width, of_normed) / count;
      const Real along =
          SumByLanes<Real>(width, [=](int64_t i) { return of_normed(i) * normed(i); }) / count;
      ForLanes(width, [=](int64_t i) {
        out[i] = (of_normed(i) - level - normed(i) * along) * scale;
        of_gains[i] += arriving[i] * normed(i);
        of_shifts[i] += arriving[i];
      });
    }
  }

  const Real *gradient, *x, *gains, *means, *scales;
  Real* of_x;
  Real* sums;  // [groups, 2, width], and 0 at first.
  int64_t rows;
  int64_t width;
};

std::tuple<Tensor, Tensor, Tensor> LayerNormGradients(const Tensor& gradient, const Tensor& input,
                                                      at::IntArrayRef normalised,
                                                      const Tensor& means, const Tensor& scales,
                                                      const std::optional<Tensor>& weight,
                                                      const std::optional<Tensor>& bias,
                                                      std::array<bool, 3> wants) {
  constexpr int64_t kGroup = LayerNormGradientRows<float>::kGroup;
  const NormedRows in(input, normalised);
  const auto wide = [&](const Tensor& x) { return Widened(x, input.scalar_type()).contiguous(); };
  const std::array reads = {wide(gradient), in.x, in.Vector(weight, 1), wide(means), wide(scales)};
  const int64_t groups = (in.rows + kGroup - 1) / kGroup;
  const Tensor of_x = in.x.new_empty(input.sizes());
  const Tensor sums = in.x.new_zeros({groups, 2, in.width});
  WithRealOf(of_x, [&]<typename Real>(Real) {
    const auto read = [&](size_t i) { return reads[i].const_data_ptr<Real>(); };
    ForEachRow(groups, kGroup * in.width,
               LayerNormGradientRows<Real>{read(0), read(1), read(2), read(3), read(4),
                                           of_x.data_ptr<Real>(), sums.data_ptr<Real>(), in.rows,
                                           in.width});
  });
  const auto total = [&](int64_t index, const std::optional<Tensor>& like) {
    return wants[index + 1] ? sums.select(1, index).sum(0).view(normalised).to(like->scalar_type())
                            : Tensor();
  };
  return {wants[0] ? of_x.to(input.scalar_type()) : Tensor(), total(0, weight), total(1, bias)};
}

TORCH_LIBRARY_IMPL(aten, PORTABLE_KEY, library) {
  library.impl("_softmax", Softmax<false>);
  library.impl("_log_softmax", Softmax<true>);
  library.impl("_softmax_backward_data", SoftmaxGradient<false>);
  library.impl("_log_softmax_backward_data", SoftmaxGradient<true>);
  library.impl("native_layer_norm", LayerNorm);
  library.impl("native_layer_norm_backward", LayerNormGradients);
}

}  // namespace
}  // namespace lockstep
