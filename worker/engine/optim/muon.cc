#include "worker/engine/optim/muon.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>
#include <set>

#include "worker/engine/models/adapter.h"

namespace lockstep {
namespace {

// On shards it uses no operator with an `alpha`. Such a kernel fuses a multiply and an add in its
// vector loop but not in its tail, so its bits would depend on where a shard ends.
class MuonRule final : public UpdateRule {
 public:
  MuonRule(v1::Optimizer::Muon spec, double rate_factor)
      : spec_(std::move(spec)), rate_factor_(rate_factor) {}

  std::vector<std::string> StateNames() const override { return {"momentum_buffer"}; }

  // In fp64 nothing may round to 16 bits, or twins could not tell a fault from rounding.
  std::optional<at::ScalarType> MixesIn(at::ScalarType of_weights) const override {
    return of_weights == at::kDouble ? at::kDouble : at::kBFloat16;
  }

  void Prepare(const UpdateBatch& batch) const override {
    const double rest = 1 - spec_.momentum();
    for (size_t i = 0; i < batch.gradients.size(); ++i) {
      const at::Tensor& gradient = batch.gradients[i];
      const at::Tensor& momentum = batch.state[0][i];
      momentum.add_(gradient.sub(momentum).mul_(rest));
      spec_.nesterov() ? gradient.sub_(momentum).mul_(rest).add_(momentum)
                       : gradient.copy_(momentum);
    }
  }

  // Newton-Schulz iterations, which take every singular value to about 1.
  at::Tensor Mix(const at::Tensor& whole) const override {
    const bool is_tall = whole.size(0) > whole.size(1);
    at::Tensor x = is_tall ? whole.t() : whole;
    x = x.div(at::linalg_vector_norm(x).clamp_min(spec_.eps()));
    const auto& factors = spec_.ns_coefficients();
    for (int step = 0; step < spec_.ns_steps(); ++step) {
      const at::Tensor gram = x.mm(x.t());
      x = at::addmm(x, at::addmm(gram, gram, gram, factors[1], factors[2]), x, factors[0]);
    }
    return is_tall ? x.t() : x;
  }

  void Apply(const UpdateBatch& batch) const override {
    for (size_t i = 0; i < batch.weights.size(); ++i) {
      batch.weights[i]
          .mul_(1 - batch.learning_rate * batch.weight_decay)
          .sub_(batch.gradients[i].mul_(batch.learning_rate * rate_factor_));
    }
  }

 private:
  v1::Optimizer::Muon spec_;
  double rate_factor_;
};

}  // namespace

std::vector<bool> HiddenMatrices(const Graph& graph) {
  std::set<ValueId> matrices;
  for (const State& state : graph.state) {
    if (HasMatrices(state)) matrices.insert(state.value);
  }
  std::set<ValueId> tables;
  // The last layer's weight, with the matrices of its adapter.
  std::set<ValueId> last;
  for (const Node& node : graph.nodes) {
    for (const ValueId value : ValuesOf(node)) {
      if (!matrices.contains(value)) continue;
      if (BaseName(node).find("embedding") != std::string_view::npos) tables.insert(value);
      if (!node.module.ends_with(kAdapterModule)) last.clear();
      last.insert(value);
    }
  }
  std::vector<bool> marks;
  for (const State& state : graph.state) {
    marks.push_back(HasMatrices(state) && !tables.contains(state.value) &&
                    !last.contains(state.value));
  }
  return marks;
}

std::shared_ptr<const UpdateRule> MakeMuonRule(const v1::Optimizer::Muon& spec,
                                               const State& state) {
  const auto rows = static_cast<double>(state.shape.end()[-2]);
  const auto columns = static_cast<double>(state.shape.back());
  return std::make_shared<MuonRule>(spec,
                                    spec.adjust_lr_fn() == v1::Optimizer::Muon::MATCH_RMS_ADAMW
                                        ? 0.2 * std::sqrt(std::max(rows, columns))
                                        : std::sqrt(std::max(1.0, rows / columns)));
}

}  // namespace lockstep
