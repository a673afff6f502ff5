#include "worker/engine/kernels/fused.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/engine/kernels/row_launch.h"

namespace lockstep {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct FusedRmsNorm : torch::autograd::Function<FusedRmsNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        double epsilon) {
    Tensor y = at::empty_like(x);
    const Tensor scales = at::empty({RowsOf(x)}, x.options());
    RunRows(x, RowsOf(x),
            RmsNormRows{Data(x), Data(weight), Data(y), Data(scales), x.size(-1),
                        static_cast<float>(epsilon)});
    context->save_for_backward({x, weight, scales});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = SavedIn(context);
    const Tensor& x = saved[0];
    const Tensor gradient = gradients[0].contiguous();
    const int64_t groups = (RowsOf(x) - 1) / RmsNormGradientRows::kGroup + 1;
    const Tensor of_x = at::empty_like(x);
    const Tensor of_weight = at::empty({groups, x.size(-1)}, x.options());
    RunRows(x, groups,
            RmsNormGradientRows{Data(gradient), Data(x), Data(saved[1]), Data(saved[2]), Data(of_x),
                                Data(of_weight), RowsOf(x), x.size(-1)});
    return {of_x, of_weight.sum(0), {}};
  }
};

struct FusedRotation : torch::autograd::Function<FusedRotation> {
  // The result keeps the heads of a position together in memory, as the projections before it and
  // the attention after it both do.
  static Tensor Turn(const Tensor& x, const Tensor& cosines, const Tensor& sines, float direction) {
    const Tensor in = x.transpose(1, 2).contiguous();
    Tensor out = at::empty_strided(x.sizes(), in.transpose(1, 2).strides(), x.options());
    WithTypeOf(x, [&]<typename Real>(Real) {
      RunRows(in.flatten(2), in.size(0) * in.size(1),
              RotationRows<Real>{Data<Real>(in), Data(cosines), Data(sines), Data<Real>(out),
                                 cosines.size(0), in.size(2), in.size(3) / 2, direction});
    });
    return out;
  }

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& cosines,
                        const Tensor& sines) {
    context->save_for_backward({cosines, sines});
    return Turn(x, cosines, sines, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = SavedIn(context);
    return {Turn(gradients[0], saved[0], saved[1], -1), {}, {}};
  }
};

// In both functions the rows of `gate` and `up` lie `stride` apart, and so do those of their
// gradients.
Tensor RunSwiGlu(const Tensor& gate, const Tensor& up, int64_t stride) {
  Tensor y = gate.new_empty(gate.sizes());
  WithTypeOf(y, [&]<typename Real>(Real) {
    RunRows(y, RowsOf(y),
            SwiGluRows<Real>{Data<Real>(gate), Data<Real>(up), Data<Real>(y), y.size(-1), stride});
  });
  return y;
}

void RunSwiGluGradient(const Tensor& of_result, const variable_list& inputs,
                       const variable_list& of_inputs, int64_t stride) {
  const Tensor gradient = of_result.contiguous();
  WithTypeOf(gradient, [&]<typename Real>(Real) {
    RunRows(gradient, RowsOf(gradient),
            SwiGluGradientRows<Real>{Data<Real>(gradient), Data<Real>(inputs[0]),
                                     Data<Real>(inputs[1]), Data<Real>(of_inputs[0]),
                                     Data<Real>(of_inputs[1]), gradient.size(-1), stride});
  });
}

struct FusedSwiGlu : torch::autograd::Function<FusedSwiGlu> {
  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up) {
    context->save_for_backward({gate, up});
    return RunSwiGlu(gate, up, gate.size(-1));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = SavedIn(context);
    variable_list results = {at::empty_like(saved[0]), at::empty_like(saved[1])};
    RunSwiGluGradient(gradients[0], saved, results, saved[0].size(-1));
    return results;
  }
};

struct FusedSwiGluOfHalves : torch::autograd::Function<FusedSwiGluOfHalves> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    const variable_list halves = x.chunk(2, -1);
    return RunSwiGlu(halves[0], halves[1], x.size(-1));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Tensor x = SavedIn(context)[0];
    const Tensor of_x = at::empty_like(x);
    RunSwiGluGradient(gradients[0], x.chunk(2, -1), of_x.chunk(2, -1), x.size(-1));
    return {of_x};
  }
};

struct FusedLogSumExpAndPick : torch::autograd::Function<FusedLogSumExpAndPick> {
  static variable_list forward(AutogradContext* context, const Tensor& logits, const Tensor& picks,
                               bool is_shifted) {
    // The gather comes first, because it checks that the picks are in range.
    Tensor picked =
        logits.gather(1, picks.unsqueeze(1)).squeeze(1).to(at::kFloat, false, /*copy=*/true);
    const Tensor peaks = at::empty_like(picked);
    const Tensor rests = at::empty_like(picked);
    WithTypeOf(logits, [&]<typename Real>(Real) {
      RunRows(logits, logits.size(0),
              LogSumExpRows<Real>{Data<Real>(logits), Data(peaks), Data(rests), logits.size(1)});
    });
    context->save_for_backward({logits, peaks, rests, picks});
    if (is_shifted) return {rests.clone(), picked.sub(peaks)};
    return {peaks.add(rests), picked};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = SavedIn(context);
    const Tensor& logits = saved[0];
    const Tensor of_total = gradients[0].contiguous();
    const Tensor of_pick = gradients[1].contiguous();
    const Tensor of_logits = at::empty_like(logits);
    WithTypeOf(logits, [&]<typename Real>(Real) {
      RunRows(logits, logits.size(0),
              LogitGradientRows<Real>{Data<Real>(logits), Data(saved[1]), Data(saved[2]),
                                      Data<int64_t>(saved[3]), Data(of_total), Data(of_pick),
                                      Data<Real>(of_logits), logits.size(1)});
    });
    return {of_logits, {}, {}};
  }
};

}  // namespace

Tensor RmsNorm(const Tensor& x, const Tensor& weight, double epsilon) {
  const Tensor wide = x.to(weight.scalar_type());
  TORCH_CHECK(weight.sizes() == at::IntArrayRef{x.size(-1)},
              "an RMS norm needs a 1-D weight as long as the last dim of its input");
  if (!HasKernel(wide, false)) return at::rms_norm(wide, weight.sizes(), weight, epsilon);
  return FusedRmsNorm::apply(wide.contiguous(), weight.contiguous(), epsilon);
}

Tensor Rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  TORCH_CHECK(x.dim() == 4 && cosines.dim() == 2 && cosines.size(1) == x.size(3) &&
                  (cosines.size(0) == x.size(2) || cosines.size(0) == x.size(0) * x.size(2)) &&
                  2 * sines.numel() == cosines.numel() && sines.dtype() == cosines.dtype(),
              "the tables of a rotary embedding do not match the shape of its input");
  const bool stays_narrow = x.scalar_type() == at::kBFloat16 && cosines.scalar_type() == at::kFloat;
  const Tensor in = stays_narrow ? x : x.to(cosines.scalar_type());
  if (HasKernel(in, true))
    return FusedRotation::apply(in, cosines.contiguous(), sines.contiguous());
  const auto by_sample = [&](const Tensor& table) {
    return table.view({-1, 1, x.size(2), table.size(1)});
  };
  const std::vector<Tensor> halves = in.chunk(2, -1);
  return in.mul(by_sample(cosines))
      .add(at::cat({halves[1].mul(by_sample(sines)).neg(), halves[0].mul(by_sample(sines))}, -1));
}

Tensor SwiGlu(const Tensor& gate, const Tensor& up) {
  if (!HasKernel(gate, true) || gate.sizes() != up.sizes() || gate.dtype() != up.dtype())
    return at::silu(gate).mul(up);
  return FusedSwiGlu::apply(gate.contiguous(), up.contiguous());
}

Tensor SwiGluOfHalves(const Tensor& x) {
  TORCH_CHECK(x.size(-1) % 2 == 0, "a gate needs an even number of features, not ", x.size(-1));
  if (HasKernel(x, true)) return FusedSwiGluOfHalves::apply(x.contiguous());
  const std::vector<Tensor> halves = x.chunk(2, -1);
  return SwiGlu(halves[0], halves[1]);
}

std::pair<Tensor, Tensor> LogSumExpAndPick(const Tensor& logits, const Tensor& picks,
                                           bool is_shifted) {
  TORCH_CHECK(logits.dim() == 2 && picks.scalar_type() == at::kLong &&
                  picks.sizes() == logits.sizes().slice(0, 1),
              "a cross-entropy needs 2-D logits, and one int64 class for each row");
  if (HasKernel(logits, true)) {
    const variable_list both =
        FusedLogSumExpAndPick::apply(logits.contiguous(), picks.contiguous(), is_shifted);
    return {both[0], both[1]};
  }
  const Tensor wide = logits.to(at::toOpMathType(logits.scalar_type()));
  const Tensor picked =
      (is_shifted ? wide.log_softmax(1) : wide).gather(1, picks.unsqueeze(1)).squeeze(1);
  return {is_shifted ? at::zeros(picked.sizes(), picked.options()) : wide.logsumexp(1), picked};
}

}  // namespace lockstep
