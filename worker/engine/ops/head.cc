#include "worker/engine/ops/head.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>

#include "worker/engine/kernels/fused.h"
#include "worker/engine/ops/classes.h"

namespace lockstep {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct HeadSettings {
  int64_t ignored = 0;
  int64_t count = -1;
  double scale = 1;
  std::optional<double> cap;
  int64_t begin = 0;
};

// The gradients of the input, the weight and the bias, in fp32 or wider. Each may be undefined.
using HeadGradients = std::array<Tensor, 3>;

// Goes through the blocks of one call. Autocast must be off, as the input already has its dtype.
class HeadBlocks {
 public:
  // Takes a block's row numbers, logits and targets. If gradients are wanted, it returns the
  // number to differentiate.
  using Visitor = std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)>;

  HeadBlocks(const Tensor& input, const Tensor& weight, const Tensor& bias, Tensor targets,
             const HeadSettings& settings)
      : shape_(input.sizes().vec()),
        input_(input.detach().reshape({-1, input.size(-1)})),
        weight_(weight.detach().to(input.scalar_type())),
        bias_(bias.defined() ? bias.detach().to(input.scalar_type()) : bias),
        targets_(std::move(targets)),
        settings_(settings) {}

  at::TensorOptions wide() const {
    return input_.options().dtype(at::toOpMathType(input_.scalar_type()));
  }

  HeadGradients Run(std::array<bool, 3> wants, const Visitor& visit) const {
    HeadGradients sums;
    if (wants[0]) sums[0] = at::zeros(input_.sizes(), wide());
    if (wants[1]) sums[1] = at::zeros(weight_.sizes(), wide());
    if (wants[2]) sums[2] = at::zeros(bias_.sizes(), wide());
    const bool differentiates = wants[0] || wants[1] || wants[2];
    const Tensor all = RowsToCompute();
    const int64_t step = HeadBlockRows(weight_.size(0), input_.is_cuda());
    for (int64_t first = 0; first < all.numel(); first += step) {
      const Tensor rows = all.slice(0, first, first + step);
      const Tensor block = input_.index_select(0, rows);
      Tensor slope;
      {
        const Tensor products = at::linear(block, weight_, bias_).requires_grad_(differentiates);
        const c10::AutoGradMode mode(differentiates);
        const Tensor result = visit(rows, Logits(products), targets_.index_select(0, rows));
        if (!differentiates) continue;
        c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
        slope = torch::autograd::grad({result}, {products})[0];
      }
      if (wants[0]) sums[0].index_copy_(0, rows, slope.mm(weight_).to(wide()));
      if (wants[1]) AddProduct(slope.t(), block, sums[1]);
      if (wants[2]) sums[2].add_(slope.sum(0, /*keepdim=*/false, sums[2].scalar_type()));
    }
    if (wants[0]) sums[0] = sums[0].view(shape_);
    return sums;
  }

 private:
  Tensor RowsToCompute() const {
    const Tensor is_target = targets_.ne(settings_.ignored);
    if (settings_.count >= 0) return is_target.nonzero_static(settings_.count).view(-1);
    // To count the targets, the host would have to wait for a GPU.
    return input_.is_cpu() ? is_target.nonzero().view(-1)
                           : at::arange(targets_.numel(), targets_.options());
  }

  Tensor Logits(const Tensor& products) const {
    const Tensor scaled = settings_.scale == 1 ? products : products.mul(settings_.scale);
    return settings_.cap ? scaled.tanh().mul(*settings_.cap) : scaled;
  }

  // A 16-bit product is made in pieces, so that no second tensor of the weight's size exists.
  static void AddProduct(const Tensor& left, const Tensor& right, const Tensor& sum) {
    if (left.dtype() == sum.dtype()) {
      sum.addmm_(left, right);
      return;
    }
    const int64_t step = std::max<int64_t>((1 << 24) / sum.size(1), 1);
    for (int64_t first = 0; first < sum.size(0); first += step)
      sum.slice(0, first, first + step).add_(left.slice(0, first, first + step).mm(right));
  }

  std::vector<int64_t> shape_;
  Tensor input_, weight_, bias_, targets_;
  HeadSettings settings_;
};

struct SummedHead : torch::autograd::Function<SummedHead> {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const std::optional<Tensor>& bias, const Tensor& targets,
                        const HeadSettings& settings, std::array<bool, 3> wants) {
    const HeadBlocks blocks(input, weight, bias.value_or(Tensor()), targets, settings);
    const Tensor losses = at::zeros(targets.sizes(), blocks.wide());
    const HeadGradients gradients =
        blocks.Run(wants, [&](const Tensor& rows, const Tensor& logits, const Tensor& classes) {
          const Tensor is_ignored = classes.eq(settings.ignored);
          const auto [totals, picked] =
              LogSumExpAndPick(logits, classes.masked_fill(is_ignored, 0), /*is_shifted=*/true);
          const Tensor own = totals.sub(picked).masked_fill(is_ignored, 0);
          losses.index_copy_(0, rows, own.detach());
          return own.sum();
        });
    context->save_for_backward({gradients.begin(), gradients.end()});
    return losses.sum();
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results = context->get_saved_variables();
    for (const Tensor& result : results) {
      if (result.defined()) result.mul_(gradients[0]);
    }
    results.resize(6);
    return results;
  }
};

struct HeadByRows : torch::autograd::Function<HeadByRows> {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const std::optional<Tensor>& bias, const Tensor& targets,
                        const HeadSettings& settings, std::array<bool, 3> wants) {
    const HeadBlocks blocks(input, weight, bias.value_or(Tensor()), targets, settings);
    Tensor statistics = at::zeros({1, 2, targets.numel()}, blocks.wide());
    blocks.Run({}, [&](const Tensor& rows, const Tensor& logits, const Tensor& classes) {
      return statistics.index_copy_(2, rows, ClassStatistics(logits, classes, settings.begin));
    });
    context->save_for_backward({input, weight, bias.value_or(Tensor()), targets});
    context->saved_data = {{"ignored", settings.ignored}, {"count", settings.count},
                           {"scale", settings.scale},     {"cap", settings.cap},
                           {"begin", settings.begin},     {"wants", wants}};
    return statistics;
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const c10::List<bool> wants = data["wants"].toBoolList();
    const HeadSettings settings = {data["ignored"].toInt(), data["count"].toInt(),
                                   data["scale"].toDouble(), data["cap"].toOptional<double>(),
                                   data["begin"].toInt()};
    const HeadGradients sums =
        HeadBlocks(saved[0], saved[1], saved[2], saved[3], settings)
            .Run({wants[0], wants[1], wants[2]},
                 [&](const Tensor& rows, const Tensor& logits, const Tensor& classes) {
                   return ClassStatistics(logits, classes, settings.begin)
                       .mul(gradients[0].index_select(2, rows))
                       .sum();
                 });
    return {sums[0], sums[1], sums[2], {}, {}, {}};
  }
};

template <typename Function>
Tensor ApplyHead(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                 const Tensor& targets, int64_t ignored, int64_t count, double scale,
                 std::optional<double> cap, int64_t begin) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::array<bool, 3> wants = {};
  if (at::GradMode::is_enabled())
    wants = {input.requires_grad(), weight.requires_grad(), bias && bias->requires_grad()};
  return Function::apply(input, weight, bias, targets,
                         HeadSettings{ignored, count, scale, cap, begin}, wants);
}

Tensor HeadBestClasses(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                       const Tensor& targets, int64_t ignored, int64_t count, double scale,
                       std::optional<double> cap, int64_t begin) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor best = at::zeros({1, 2, targets.numel()}, input.options().dtype(at::kDouble));
  HeadBlocks(input, weight, bias.value_or(Tensor()), targets, {ignored, count, scale, cap, begin})
      .Run({}, [&](const Tensor& rows, const Tensor& logits, const Tensor& classes) {
        return best.index_copy_(2, rows, BestClasses(logits, classes, begin));
      });
  return best;
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  const std::string signature =
      "(Tensor input, Tensor weight, Tensor? bias, Tensor targets, int ignored, int count, "
      "float scale, float? cap, int begin=0) -> Tensor";
  library.def(("head_loss" + signature).c_str(), ApplyHead<SummedHead>);
  library.def(("head_statistics" + signature).c_str(), ApplyHead<HeadByRows>);
  library.def(("head_best_classes" + signature).c_str(), HeadBestClasses);
}

}  // namespace

int64_t HeadBlockRows(int64_t classes, bool is_on_gpu) {
  return std::clamp<int64_t>((is_on_gpu ? 1 << 28 : 1 << 25) / classes, 1, is_on_gpu ? 4096 : 256);
}

}  // namespace lockstep
