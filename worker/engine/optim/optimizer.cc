#include "worker/engine/optim/optimizer.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <tuple>

#include "common/status.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/observe/measure.h"

namespace lockstep {

Optimizer::Optimizer(const ModelState& state, v1::Optimizer spec, std::vector<ParameterRule> rules,
                     std::optional<Scaler> scaler)
    : state_(state),
      spec_(std::move(spec)),
      rules_(std::move(rules)),
      scaler_(scaler),
      updates_(rules_.size()) {
  const std::shared_ptr<const UpdateRule> of_job = MakeUpdateRule(spec_);
  for (ParameterRule& rule : rules_) {
    if (rule.update == nullptr) rule.update = of_job;
  }
}

std::vector<std::string> Optimizer::StateNames(const v1::Optimizer& spec) {
  return MakeUpdateRule(spec)->StateNames();
}

void Optimizer::Step(const Gradients& gradients, const at::Tensor& norm, double learning_rate) {
  if (scaler_) {
    const bool is_finite = std::isfinite(norm.item<double>());
    scaler_->Update(is_finite);
    if (!is_finite) return;
  }
  if (spec_.has_clip_norm()) Clip(gradients, norm);
  if (spec_.has_larc()) ApplyLarc(gradients, learning_rate);
  Update(gradients, learning_rate);
  NormaliseRows();
}

void Optimizer::Update(const Gradients& gradients, double learning_rate) {
  std::map<int, WholeTensors::Work> work;
  std::vector<int> may_need_work;
  for (int index = 0; index < std::ssize(rules_); ++index) {
    if (gradients.Has(index)) ++updates_[index];
    std::optional<WholeTensors::Work> own = WholeWork(index, gradients, learning_rate);
    if (own) may_need_work.push_back(index);
    if (own && gradients.Has(index)) work.emplace(index, *std::move(own));
  }
  const auto batches = BatchesOfShards(gradients, learning_rate);
  for (const auto& [rule, batch] : batches) rule->Prepare(batch);
  if (!work.empty()) {
    if (!whole_tensors_) whole_tensors_.emplace(state_, may_need_work);
    whole_tensors_->Run(work);
  }
  for (const auto& [rule, batch] : batches) rule->Apply(batch);
}

absl::Status Optimizer::Load(int index, int64_t updates, const std::vector<InitialValue>& slots) {
  updates_[index] = updates;
  for (const int entry : state_.EntriesOf(index)) {
    slots_.erase(entry);
    for (size_t slot = 0; updates > 0 && slot < SlotsOf(entry).size(); ++slot)
      RETURN_IF_ERROR(state_.Fill(entry, slots.at(slot), Slot(entry, slot)));
  }
  return absl::OkStatus();
}

void Optimizer::Clip(const Gradients& gradients, const at::Tensor& norm) const {
  if (gradients.by_entry().empty()) return;
  const at::Tensor factor =
      at::full({}, spec_.clip_norm(), norm.options()).div(norm.add(1e-6)).clamp_max(1);
  std::vector<at::Tensor> locals;
  for (const auto& [entry, gradient] : gradients.by_entry()) locals.push_back(gradient.local());
  Scale(locals, factor);
}

// LARC scales each gradient by the ratio of two norms, and adds the weight decay itself.
void Optimizer::ApplyLarc(const Gradients& gradients, double learning_rate) const {
  // Each parameter is followed by its gradient.
  std::vector<Share> shares(2 * rules_.size());
  for (auto& [index, share] : gradients.Shares()) {
    shares[2 * index] = state_.ShareOf(index, /*copy=*/0);
    shares[2 * index + 1] = std::move(share);
  }
  const std::vector<double> norms = Norms(state_.layout().mesh, shares);
  const v1::Optimizer::Larc& larc = spec_.larc();
  for (const auto& [entry, gradient] : gradients.by_entry()) {
    const int index = state_.layout().IndexOf(entry);
    const double weight_norm = norms[2 * index];
    const double gradient_norm = norms[2 * index + 1];
    if (weight_norm == 0 || gradient_norm == 0) continue;
    const ParameterRule& rule = rules_[index];
    double factor = larc.trust_coefficient() * weight_norm /
                    (gradient_norm + rule.weight_decay * weight_norm + larc.eps());
    if (larc.clip()) factor = std::min(factor / (learning_rate * rule.lr_scale), 1.0);
    // `add_` with an alpha would use a fused multiply-add in its vector loop but not in its tail,
    // so its bits would depend on where the shard ends.
    const at::Tensor decay = state_.parameters().Flat(entry).local().mul(rule.weight_decay);
    gradient.local().add_(decay).mul_(factor);
  }
}

std::vector<std::pair<const UpdateRule*, UpdateBatch>> Optimizer::BatchesOfShards(
    const Gradients& gradients, double learning_rate) {
  std::map<std::tuple<const UpdateRule*, double, double, int64_t>, UpdateBatch> batches;
  for (const auto& [entry, gradient] : gradients.by_entry()) {
    const int index = state_.layout().IndexOf(entry);
    const UpdateRule* rule = rules_[index].update.get();
    const std::vector<DistributedTensor>& slots = SlotsOf(entry);
    if (rule->NeedsWholeTensor() || gradient.local().numel() == 0) continue;
    const UpdateBatch own = BatchFor(index, learning_rate);
    UpdateBatch& batch =
        batches.try_emplace({rule, own.learning_rate, own.weight_decay, own.step}, own)
            .first->second;
    batch.weights.push_back(state_.parameters().Flat(entry).local());
    batch.gradients.push_back(gradient.local());
    batch.state.resize(slots.size());
    for (size_t slot = 0; slot < slots.size(); ++slot)
      batch.state[slot].push_back(slots[slot].local());
  }
  std::vector<std::pair<const UpdateRule*, UpdateBatch>> all;
  for (auto& [key, batch] : batches) all.emplace_back(std::get<0>(key), std::move(batch));
  return all;
}

std::optional<WholeTensors::Work> Optimizer::WholeWork(int index, const Gradients& gradients,
                                                       double learning_rate) {
  const State& state = state_.layout().whole.state[index];
  if (state.role != State::kParameter || !state.requires_grad) return std::nullopt;
  const UpdateRule* rule = rules_[index].update.get();
  const auto gradient = [&gradients](int entry) { return gradients.by_entry().at(entry); };
  if (const std::optional<at::ScalarType> dtype = rule->MixesIn(state.dtype)) {
    const auto mix = [rule](const std::vector<at::Tensor>& wholes) {
      wholes[0].copy_(rule->Mix(wholes[0]));
    };
    return WholeTensors::Work{{gradient}, *dtype, mix};
  }
  if (!rule->NeedsWholeTensor()) return std::nullopt;
  const auto apply =
      [rule, settings = BatchFor(index, learning_rate)](const std::vector<at::Tensor>& wholes) {
        UpdateBatch batch = settings;
        batch.weights = {wholes[0]};
        batch.gradients = {wholes[1]};
        for (const at::Tensor& slot : std::span(wholes).subspan(2)) batch.state.push_back({slot});
        rule->Apply(batch);
      };
  const auto weights = [this](int entry) { return state_.parameters().Flat(entry); };
  WholeTensors::Work work = {{weights, gradient}, state.dtype, apply};
  for (size_t slot = 0; slot < rule->StateNames().size(); ++slot)
    work.tensors.emplace_back([this, slot](int entry) { return SlotsOf(entry)[slot]; });
  return work;
}

// It covers frozen parameters too. The tensor axis never splits such a parameter within a row.
void Optimizer::NormaliseRows() const {
  const std::vector<State>& entries = state_.layout().part.graph.state;
  for (int entry = 0; entry < std::ssize(entries); ++entry) {
    if (!entries[entry].has_unit_rows || !state_.parameters().Holds(entry)) continue;
    const DistributedTensor flat = state_.parameters().Flat(entry);
    const at::Tensor rows = flat.Whole().view(entries[entry].shape);
    flat.CopyBlockOf(rows.div(rows.norm(2, {1}, /*keepdim=*/true).clamp_min(1e-12)));
  }
}

const std::vector<DistributedTensor>& Optimizer::SlotsOf(int entry) {
  const auto [found, is_new] = slots_.try_emplace(entry);
  if (is_new) {
    const DistributedTensor flat = state_.parameters().Flat(entry);
    const size_t count = StateNames(state_.layout().IndexOf(entry)).size();
    while (found->second.size() < count)
      found->second.push_back(flat.WithLocal(at::zeros_like(flat.local())));
  }
  return found->second;
}

UpdateBatch Optimizer::BatchFor(int index, double learning_rate) const {
  const ParameterRule& rule = rules_[index];
  return {learning_rate * rule.lr_scale, spec_.has_larc() ? 0 : rule.weight_decay, updates_[index]};
}

}  // namespace lockstep
