#include "worker/engine/optim/update_rule.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>

namespace lockstep {
namespace {

// The fused kernels take an empty list for state that their settings do not need.
at::TensorList SlotOrNone(const UpdateBatch& batch, size_t slot) {
  return slot < batch.state.size() ? at::TensorList(batch.state[slot]) : at::TensorList();
}

class SgdRule final : public UpdateRule {
 public:
  explicit SgdRule(v1::Optimizer::Sgd spec) : spec_(std::move(spec)) {}

  std::vector<std::string> StateNames() const override {
    if (spec_.momentum() == 0) return {};
    return {"momentum_buffer"};
  }

  void Apply(const UpdateBatch& batch) const override {
    at::_fused_sgd_(batch.weights, batch.gradients, SlotOrNone(batch, 0), batch.weight_decay,
                    spec_.momentum(), batch.learning_rate, spec_.dampening(), spec_.nesterov(),
                    /*maximize=*/false, /*is_first_step=*/batch.step == 1 && spec_.momentum() != 0);
  }

 private:
  v1::Optimizer::Sgd spec_;
};

class AdamWRule final : public UpdateRule {
 public:
  explicit AdamWRule(v1::Optimizer::AdamW spec) : spec_(std::move(spec)) {}

  std::vector<std::string> StateNames() const override {
    if (spec_.amsgrad()) return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    return {"exp_avg", "exp_avg_sq"};
  }

  void Apply(const UpdateBatch& batch) const override {
    TORCH_CHECK(spec_.betas_size() == 2, "AdamW needs two betas, such as 0.9 and 0.999");
    const at::Tensor step = at::full({}, batch.step, batch.weights[0].options().dtype(at::kFloat));
    at::_fused_adamw_(batch.weights, batch.gradients, batch.state[0], batch.state[1],
                      SlotOrNone(batch, 2), std::vector(batch.weights.size(), step),
                      batch.learning_rate, spec_.betas(0), spec_.betas(1), batch.weight_decay,
                      spec_.eps(), spec_.amsgrad(), /*maximize=*/false);
  }

 private:
  v1::Optimizer::AdamW spec_;
};

}  // namespace

std::shared_ptr<const UpdateRule> MakeUpdateRule(const v1::Optimizer& spec) {
  if (spec.has_adamw()) return std::make_shared<AdamWRule>(spec.adamw());
  return std::make_shared<SgdRule>(spec.sgd());
}

}  // namespace lockstep
