#include "worker/engine/execute/tile_group.h"

#include <ATen/ops/full_like.h>
#include <c10/core/AutogradState.h>
#include <c10/core/alignment.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <ranges>

#include "worker/engine/execute/layout.h"
#include "worker/engine/observe/layer_tracker.h"
#include "worker/engine/observe/tracer.h"

namespace lockstep {
namespace {

// Returns `value` dense and aligned, by a copy if need be. A view of a parameter is copied too,
// since the parameter may be freed.
at::Tensor AtBoundary(const at::Tensor& value, at::MemoryFormat layout,
                      const std::vector<at::Tensor>& parameters) {
  const auto holds_value = [&](const at::Tensor& parameter) {
    return parameter.is_alias_of(value);
  };
  const bool has_layout = layout == at::MemoryFormat::Contiguous
                              ? value.strides() == c10::contiguous_strides(value.sizes())
                              : value.strides() == c10::get_channels_last_strides_2d(value.sizes());
  const bool is_fit = has_layout &&
                      value.storage_offset() * value.element_size() % c10::gAlignment == 0 &&
                      std::ranges::none_of(parameters, holds_value);
  return is_fit ? value : value.clone(layout);
}

bool HasTensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

// A tensor that shares memory with `tensor`, but has no autograd history.
at::Tensor Leaf(const at::Tensor& tensor) {
  return tensor.detach().requires_grad_(tensor.requires_grad());
}

// Returns the leaf of a stack that serves several ranks, with a copy for each of `peers.sums`.
at::Tensor LeafOfStack(const at::Tensor& stack, const ExpertPeers& peers) {
  std::vector<int64_t> shape = stack.sizes().vec();
  shape.insert(shape.begin(), std::ssize(peers.sums));
  at::Tensor leaf = stack.detach().expand(shape).detach().requires_grad_();
  // Its gradients are sums already, which must not be rounded to 16 bits.
  leaf.set_grad_dtype(at::toOpMathType(stack.scalar_type()));
  return leaf;
}

}  // namespace

TileGroup::TileGroup(const Setting& setting, std::vector<TileValues> tiles)
    : setting_(setting), tiles_(std::move(tiles)), histories_(tiles_.size()) {}

void TileGroup::Run(int unit, const std::vector<at::Tensor>& parameters, bool is_rerun) {
  const Graph& graph = setting_.graph;
  const UnitFlow& flow = setting_.flow.units[unit];
  const auto bind = [&](size_t parameter) {
    for (size_t tile = 0; tile < size(); ++tile) {
      const State& state = graph.state[flow.parameters[parameter]];
      const ExpertPeers& peers = tiles_[tile].context.experts;
      const at::Tensor leaf =
          state.is_stack && peers.size() > 1 && parameters[parameter].requires_grad()
              ? LeafOfStack(parameters[parameter], peers)
              : Leaf(parameters[parameter]);
      tiles_[tile].values[state.value] = leaf;
      if (leaf.requires_grad())
        histories_[tile].tapes[unit].parameters.emplace_back(parameter, leaf);
    }
  };
  // A 16-bit parameter gets a leaf for each node that reads it, so that their gradients add in
  // fp32.
  std::map<ValueId, size_t> narrow;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (c10::isReducedFloatingType(parameters[i].scalar_type())) {
      narrow[graph.state[flow.parameters[i]].value] = i;
    } else {
      bind(i);
    }
  }
  for (size_t tile = 0; tile < size(); ++tile) {
    for (const ValueId id : flow.inputs) {
      c10::IValue& value = tiles_[tile].values[id];
      if (HasTensor(value) && value.toTensor().requires_grad())
        value = histories_[tile].tapes[unit].inputs[id] = Leaf(value.toTensor());
    }
  }

  for (int node = graph.units[unit].begin; node < graph.units[unit].end; ++node) {
    for (const ValueId id : narrow.empty() ? std::vector<ValueId>() : ValuesOf(graph.nodes[node])) {
      if (narrow.contains(id)) bind(narrow[id]);
    }
    const auto [tracker, tracer] = setting_.followers;
    if (tracker != nullptr) tracker->Before(node, tiles_[0].values);
    if (setting_.only == nullptr || (*setting_.only)[node])
      tracer != nullptr ? tracer->Run(node, tiles_, is_rerun) : RunNode(graph, node, tiles_);
    for (TileValues& tile : tiles_) {
      for (const ValueId id : setting_.flow.last_reads[node]) tile.values[id] = c10::IValue();
    }
    if (tracker != nullptr) tracker->After(node, graph.units[unit], tiles_[0].values, is_rerun);
  }

  for (size_t tile = 0; tile < size(); ++tile) {
    for (const ValueId id : flow.outputs) {
      c10::IValue& value = tiles_[tile].values[id];
      if (!HasTensor(value)) continue;
      const at::Tensor output =
          AtBoundary(value.toTensor(), LayoutAtBoundary(value.toTensor()), parameters);
      value = Leaf(output);
      if (output.requires_grad()) histories_[tile].tapes[unit].outputs[id] = output;
    }
  }
}

void TileGroup::Forward(int unit, const std::vector<at::Tensor>& parameters) {
  const bool has_backward = tiles_[0].context.training && setting_.only == nullptr;
  const bool runs_again =
      has_backward && setting_.recomputes && unit + 1 < std::ssize(setting_.flow.units);
  for (size_t tile = 0; tile < size() && runs_again; ++tile) {
    Values& reads = histories_[tile].reads[unit];
    for (const ValueId id : setting_.flow.units[unit].reads) {
      c10::IValue& read = reads.emplace_back(tiles_[tile].values[id]);
      // With a copy, the recomputation reads what the first forward read, and its writes are lost.
      if (HasTensor(read) && setting_.flow.is_overwritten[id]) read = Leaf(read.toTensor().clone());
    }
  }
  // LibTorch chooses some kernels by whether a gradient is required. So this forward records its
  // history even if that is dropped at once.
  Run(unit, parameters, /*is_rerun=*/false);
  for (History& history : histories_) {
    if (runs_again || !has_backward) history.tapes.erase(unit);
  }
}

void TileGroup::Rerun(int unit, const std::vector<at::Tensor>& parameters) {
  const UnitFlow& flow = setting_.flow.units[unit];
  for (size_t tile = 0; tile < size(); ++tile) {
    // The first forward has noted the routing.
    tiles_[tile].context.routing = nullptr;
    tiles_[tile].values.resize(setting_.graph.values);
    PutValues(tile, flow.reads, histories_[tile].reads.extract(unit).mapped());
  }
  Run(unit, parameters, /*is_rerun=*/true);
  for (size_t tile = 0; tile < size(); ++tile) {
    for (const auto* ids : {&flow.reads, &flow.outputs}) PutValues(tile, *ids, Values(ids->size()));
  }
}

at::Tensor TileGroup::TallyOf(size_t tile) const {
  const std::optional<ValueId> tally = setting_.graph.tally;
  return tally && !tiles_[tile].context.training ? tiles_[tile].values[*tally].toTensor()
                                                 : at::Tensor();
}

at::Tensor TileGroup::EndForward(size_t tile, double weight) {
  at::Tensor loss = TakeValues(tile, {setting_.graph.loss})[0].toTensor().detach();
  histories_[tile].gradients[setting_.graph.loss] = at::full_like(loss, weight);
  return loss;
}

Values TileGroup::TakeValues(size_t tile, const std::vector<ValueId>& ids) {
  Values taken;
  for (const ValueId id : ids) taken.push_back(tiles_[tile].values[id]);
  tiles_[tile].values = Values();
  return taken;
}

void TileGroup::PutValues(size_t tile, const std::vector<ValueId>& ids, const Values& values) {
  for (size_t i = 0; i < ids.size(); ++i) tiles_[tile].values[ids[i]] = values[i];
}

Values TileGroup::TakeGradients(size_t tile, const std::vector<ValueId>& ids) {
  Values taken(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (auto gradient = histories_[tile].gradients.extract(ids[i])) taken[i] = gradient.mapped();
  }
  return taken;
}

void TileGroup::PutGradients(size_t tile, const std::vector<ValueId>& ids,
                             const Values& gradients) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (HasTensor(gradients[i])) histories_[tile].gradients[ids[i]] = gradients[i].toTensor();
  }
}

std::vector<std::vector<at::Tensor>> TileGroup::Backward(
    int unit, const std::vector<at::Tensor>& parameters) {
  if (histories_[0].reads.contains(unit)) Rerun(unit, parameters);
  std::vector<std::vector<at::Tensor>> results(size(), std::vector<at::Tensor>(parameters.size()));
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> seeds;
  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor*> sums;  // Where the gradient of each leaf goes.
  for (size_t tile = 0; tile < size(); ++tile) {
    History& history = histories_[tile];
    const Tape tape = std::exchange(history.tapes[unit], {});
    for (const auto& [id, output] : tape.outputs) {
      auto gradient = history.gradients.extract(id);
      if (!gradient || !gradient.mapped().defined()) continue;
      outputs.push_back(output);
      seeds.push_back(AtBoundary(gradient.mapped(), LayoutAtBoundary(output), {}));
    }
    for (const auto& [parameter, leaf] : tape.parameters | std::views::reverse) {
      leaves.push_back(leaf);
      sums.push_back(&results[tile][parameter]);
    }
    for (const auto& [id, leaf] : tape.inputs) {
      leaves.push_back(leaf);
      sums.push_back(&history.gradients[id]);
    }
  }
  if (outputs.empty() || leaves.empty()) return results;

  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const std::vector<at::Tensor> found =
      torch::autograd::grad(outputs, leaves, seeds, /*retain_graph=*/false, /*create_graph=*/false,
                            /*allow_unused=*/true);
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].defined()) AddTo(*sums[i], found[i]);
  }
  return results;
}

}  // namespace lockstep
