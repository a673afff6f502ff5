#include "worker/engine/train/tile_run.h"

#include <ATen/ops/full_like.h>
#include <c10/core/AutogradState.h>
#include <c10/core/alignment.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

namespace lockstep {
namespace {

// A value that is a view of a parameter is copied too, since the parameter may be freed.
at::Tensor AtBorder(const at::Tensor& value, const std::vector<at::Tensor>& parameters) {
  const auto holds_value = [&](const at::Tensor& parameter) {
    return parameter.is_alias_of(value);
  };
  const bool is_fit = value.strides() == c10::contiguous_strides(value.sizes()) &&
                      value.storage_offset() * value.element_size() % c10::gAlignment == 0 &&
                      std::ranges::none_of(parameters, holds_value);
  return is_fit ? value : value.clone(at::MemoryFormat::Contiguous);
}

bool HasTensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

}  // namespace

TileRun::TileRun(const Graph& graph, const Flow& flow, TileContext context, Values values)
    : graph_(graph),
      flow_(flow),
      context_(context),
      values_(std::move(values)),
      tapes_(graph.units.size()) {}

void TileRun::Forward(int unit, std::vector<at::Tensor> parameters) {
  const UnitFlow& flow = flow_.units[unit];
  Tape& tape = tapes_[unit];
  for (size_t i = 0; i < parameters.size(); ++i) {
    values_[graph_.state[flow.parameters[i]].value] = parameters[i];
  }
  for (const ValueId id : flow.inputs) {
    if (!HasTensor(values_[id]) || !values_[id].toTensor().requires_grad()) continue;
    values_[id] = tape.inputs[id] = values_[id].toTensor().detach().requires_grad_();
  }
  for (int node = graph_.units[unit].begin; node < graph_.units[unit].end; ++node) {
    RunNode(graph_, node, context_, values_);
    for (const ValueId id : flow_.last_reads[node]) values_[id] = c10::IValue();
  }
  for (const ValueId id : flow.outputs) {
    if (!HasTensor(values_[id])) continue;
    const at::Tensor output = AtBorder(values_[id].toTensor(), parameters);
    values_[id] = output;
    if (output.requires_grad()) tape.outputs[id] = output;
  }
  tape.parameters = std::move(parameters);
  // In eval mode no backward will come to release it.
  if (!context_.training) tape = {};
}

at::Tensor TileRun::EndForward(double weight) {
  at::Tensor loss = values_[graph_.loss].toTensor().detach();
  gradients_[graph_.loss] = at::full_like(loss, weight);
  values_ = Values();
  return loss;
}

Values TileRun::TakeValues(const std::vector<ValueId>& ids) {
  Values taken;
  for (const ValueId id : ids) taken.push_back(values_[id]);
  values_ = Values();
  return taken;
}

void TileRun::PutValues(const std::vector<ValueId>& ids, const Values& values) {
  for (size_t i = 0; i < ids.size(); ++i) values_[ids[i]] = values[i];
}

Values TileRun::TakeGradients(const std::vector<ValueId>& ids) {
  Values taken(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (auto gradient = gradients_.extract(ids[i])) taken[i] = gradient.mapped();
  }
  return taken;
}

void TileRun::PutGradients(const std::vector<ValueId>& ids, const Values& gradients) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (HasTensor(gradients[i])) gradients_[ids[i]] = gradients[i].toTensor();
  }
}

std::vector<at::Tensor> TileRun::Backward(int unit) {
  Tape tape = std::move(tapes_[unit]);
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> seeds;
  for (auto& [id, output] : tape.outputs) {
    auto gradient = gradients_.extract(id);
    if (!gradient) continue;
    outputs.push_back(std::move(output));
    seeds.push_back(AtBorder(gradient.mapped(), {}));
  }
  std::vector<at::Tensor> leaves;
  std::ranges::copy_if(tape.parameters, std::back_inserter(leaves), &at::Tensor::requires_grad);
  for (const auto& [id, input] : tape.inputs) leaves.push_back(input);
  std::vector<at::Tensor> results(tape.parameters.size());
  if (outputs.empty() || leaves.empty()) return results;

  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const std::vector<at::Tensor> found =
      torch::autograd::grad(outputs, leaves, seeds, /*retain_graph=*/false, /*create_graph=*/false,
                            /*allow_unused=*/true);
  auto next = found.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    if (tape.parameters[i].requires_grad()) results[i] = *next++;
  }
  for (const auto& [id, input] : tape.inputs) {
    const at::Tensor& gradient = *next++;
    if (!gradient.defined()) continue;
    const auto [sum, is_first] = gradients_.try_emplace(id, gradient);
    if (!is_first) sum->second = sum->second.add(gradient);
  }
  return results;
}

}  // namespace lockstep
