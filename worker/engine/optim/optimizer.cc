#include "worker/engine/optim/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

#include <array>
#include <compare>

#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

// Parameters that agree in these share a kernel call.
struct Hyper {
  double learning_rate = 0;
  double weight_decay = 0;
  int64_t updates = 0;  // With this one.

  auto operator<=>(const Hyper&) const = default;
};

struct Lists {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, 3> state;
};

void Update(const v1::Optimizer& spec, const Hyper& hyper, const Lists& lists) {
  if (spec.has_sgd()) {
    const v1::Optimizer::Sgd& sgd = spec.sgd();
    at::_fused_sgd_(lists.weights, lists.gradients, lists.state[0], hyper.weight_decay,
                    sgd.momentum(), hyper.learning_rate, sgd.dampening(), sgd.nesterov(),
                    /*maximize=*/false,
                    /*is_first_step=*/hyper.updates == 1 && sgd.momentum() != 0);
    return;
  }
  const v1::Optimizer::AdamW& adamw = spec.adamw();
  const at::Tensor count =
      at::full({}, hyper.updates, lists.weights[0].options().dtype(at::kFloat));
  at::_fused_adamw_(lists.weights, lists.gradients, lists.state[0], lists.state[1], lists.state[2],
                    std::vector(lists.weights.size(), count), hyper.learning_rate, adamw.betas(0),
                    adamw.betas(1), hyper.weight_decay, adamw.eps(), adamw.amsgrad(),
                    /*maximize=*/false);
}

}  // namespace

std::vector<std::string> Optimizer::StateNames(const v1::Optimizer& spec) {
  if (spec.adamw().amsgrad()) return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  if (spec.has_adamw()) return {"exp_avg", "exp_avg_sq"};
  if (spec.sgd().momentum() != 0) return {"momentum_buffer"};
  return {};
}

void Optimizer::Clip(const Gradients& gradients, const at::Tensor& norm) const {
  if (!spec_.has_clip_norm() || gradients.empty()) return;
  const at::Tensor factor =
      at::full({}, spec_.clip_norm(), norm.options()).div(norm.add(1e-6)).clamp_max(1);
  std::vector<at::Tensor> locals;
  for (const auto& [index, gradient] : gradients) locals.push_back(gradient.local());
  Scale(locals, factor);
}

void Optimizer::Adapt(int parameter, const at::Tensor& weight, const at::Tensor& gradient,
                      double weight_norm, double gradient_norm, double learning_rate) const {
  if (weight_norm == 0 || gradient_norm == 0) return;
  const ParameterRule& rule = rules_[parameter];
  const v1::Optimizer::Larc& larc = spec_.larc();
  double factor = larc.trust_coefficient() * weight_norm /
                  (gradient_norm + rule.weight_decay * weight_norm + larc.eps());
  if (larc.clip()) factor = std::min(factor / (learning_rate * rule.lr_scale), 1.0);
  // One kernel for both would fuse the product in its vector body, but not in its tail.
  gradient.add_(weight.mul(rule.weight_decay)).mul_(factor);
}

const Optimizer::Memory& Optimizer::Remember(int parameter, const DistributedTensor& flat,
                                             int64_t updates) {
  Memory& memory = memory_[parameter] = {updates, {}};
  while (memory.tensors.size() < StateNames(spec_).size())
    memory.tensors.push_back(flat.WithLocal(at::zeros_like(flat.local())));
  return memory;
}

void Optimizer::Step(const Parameters& parameters, const Gradients& gradients,
                     double learning_rate) {
  std::map<Hyper, Lists> calls;
  for (const auto& [index, gradient] : gradients) {
    if (!memory_.contains(index)) Remember(index, gradient, 0);
    Memory& memory = memory_[index];
    ++memory.updates;
    if (gradient.local().numel() == 0) continue;
    const ParameterRule& rule = rules_[index];
    Lists& lists = calls[{learning_rate * rule.lr_scale, spec_.has_larc() ? 0 : rule.weight_decay,
                          memory.updates}];
    lists.weights.push_back(parameters.Flat(index).local());
    lists.gradients.push_back(gradient.local());
    for (size_t i = 0; i < memory.tensors.size(); ++i) {
      lists.state[i].push_back(memory.tensors[i].local());
    }
  }
  for (const auto& [hyper, lists] : calls) Update(spec_, hyper, lists);
}

}  // namespace lockstep
