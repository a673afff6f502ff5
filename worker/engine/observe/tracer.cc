#include "worker/engine/observe/tracer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

using Operator = v1::Difference::Operator;
using torch::autograd::Edge;
using torch::autograd::variable_list;

bool IsMove(const Node& node) { return node.op.Is(OperatorTraits::Kind::kMove); }

std::string NameOf(const Node& node) {
  constexpr std::array kMoves = {
      "copy to the slices",          "sum over the slices", "split into slices",
      "gather of the slices",        "halo exchange",       "halo sum",
      "exchange of tokens for heads"};
  return IsMove(node) ? kMoves.at(node.move.kind) : c10::toString(node.op.operator_name());
}

at::Tensor TensorOf(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

// Finds each edge from an autograd node made since sequence number `start` to an older node. Calls
// `on_exit` with the newer node and the edge's index in it.
void ForEachExit(const std::vector<at::Tensor>& results, uint64_t start,
                 const std::function<void(torch::autograd::Node&, size_t)>& on_exit) {
  const uint64_t end = at::sequence_number::peek();
  const auto is_new = [&](const auto* function) {
    return function != nullptr && function->sequence_nr() >= start && function->sequence_nr() < end;
  };
  std::vector<torch::autograd::Node*> open;
  for (const at::Tensor& result : results) open.push_back(result.grad_fn().get());
  for (std::set<torch::autograd::Node*> seen; !open.empty();) {
    torch::autograd::Node* function = open.back();
    open.pop_back();
    if (!is_new(function) || !seen.insert(function).second) continue;
    for (size_t i = 0; i < function->num_outputs(); ++i) {
      torch::autograd::Node* next = function->next_edge(i).function.get();
      if (next != nullptr && !is_new(next)) on_exit(*function, i);
      open.push_back(next);
    }
  }
}

}  // namespace

Tracer::Tracer(const Part& part, bool takes_sums) : part_(part), takes_sums_(takes_sums) {
  for (size_t index = 0; index < part.graph.nodes.size(); ++index) {
    const Node& node = part.graph.nodes[index];
    const bool shares_site = !stages_.empty() && stages_.back().site() == part.model_nodes[index];
    if (!shares_site || stages_.back().operator_().name() != NameOf(node)) {
      v1::Trace::Stage stage;
      stage.set_site(part.model_nodes[index]);
      stage.set_order(shares_site ? stages_.back().order() + 1 : 0);
      stage.set_is_move(IsMove(node));
      stage.mutable_operator_()->set_name(NameOf(node));
      stage.mutable_operator_()->set_module(node.module);
      stage.mutable_operator_()->set_source(node.source);
      stages_.push_back(stage);
    }
    stage_of_.push_back(static_cast<int>(stages_.size()) - 1);
  }
  for (const auto& [value, cells] : part.cells) {
    const bool is_input = std::ranges::count(part.graph.inputs, value, &Input::value) > 0;
    if (value < part.whole_values && !is_input) logical_.insert(cells.ids.begin(), cells.ids.end());
  }
  for (const State& state : part.graph.state) {
    parameters_.insert(state.value);
    if (state.is_stack) stacks_.insert(state.value);
  }
  for (const Node& node : part.graph.nodes) {
    if (IsMove(node) && stacks_.contains(ValuesOf(node)[0]))
      stacks_.insert(node.results.begin(), node.results.end());
  }
}

PerAxis<int> Tracer::SlicesOf(ValueId value) const {
  const auto found = part_.slices.find(value);
  return found == part_.slices.end() ? PerAxis<int>{-1, -1} : found->second;
}

void Tracer::Run(int index, std::span<TileValues> tiles, bool is_rerun) {
  const Node& node = part_.graph.nodes[index];
  const int stage = stage_of_[index];
  // For each argument, the autograd edge that its gradient will take, and where to record that.
  std::vector<std::pair<Edge, Key>> arguments;
  for (const TileValues& tile : tiles) {
    for (const ValueId id : node.results.empty() ? std::vector<ValueId>() : ValuesOf(node)) {
      const at::Tensor argument = TensorOf(tile.values[id]);
      if (!argument.defined() || !argument.requires_grad() || stacks_.contains(id)) continue;
      arguments.emplace_back(torch::autograd::impl::gradient_edge(argument),
                             Key{stage, Operator::BACKWARD, tile.context.first_row,
                                 SlicesOf(IsMove(node) ? id : node.results[0]),
                                 !IsMove(node) && !parameters_.contains(id)});
    }
  }
  const uint64_t start = at::sequence_number::peek();
  RunNode(part_.graph, index, tiles);

  std::vector<at::Tensor> results;
  for (const TileValues& tile : tiles) {
    for (const ValueId id : node.results) {
      const at::Tensor result = TensorOf(tile.values[id]);
      if (!result.defined() || stacks_.contains(id)) continue;
      results.push_back(result);
      // A view creates its autograd node lazily, and ForEachExit must find it.
      result.grad_fn();
      if (node.op.Is(OperatorTraits::Kind::kUninitialised)) result.detach().zero_();
      // An operator's later results may be scratch space. Those of topk are a router's choices.
      if (id != node.results[0] && !IsMove(node) && BaseName(node) != "topk") continue;
      Record({stage, is_rerun ? Operator::RECOMPUTE : Operator::FORWARD, tile.context.first_row,
              SlicesOf(id), logical_.contains(id)},
             result);
      if (id == part_.graph.loss && takes_sums_)
        losses_[tile.context.first_row] = result.item<double>();
    }
  }
  ForEachExit(results, start, [&](torch::autograd::Node& function, size_t exit) {
    const auto found =
        std::ranges::find(arguments, function.next_edge(exit), &std::pair<Edge, Key>::first);
    if (found == arguments.end()) return;
    function.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [this, exit, key = found->second](const variable_list& gradients, const variable_list&) {
          if (gradients[exit].defined()) Record(key, gradients[exit]);
          return gradients;
        }));
  });
}

void Tracer::Record(const Key& key, const at::Tensor& value) {
  if (value.layout() != at::kStrided) return;
  const at::Tensor plain = value.detach().resolve_conj().resolve_neg().contiguous();
  const at::Tensor flat = (plain.is_complex() ? at::view_as_real(plain) : plain).view(-1);
  const at::Tensor hash = at::zeros({}, flat.options().dtype(at::kLong));
  AddFingerprint(flat, 0, hash);
  Totals& totals = totals_[key];
  totals.fingerprint += hash.item<int64_t>();
  totals.elements += flat.numel();
  if (!takes_sums_) return;
  // The sums leave out the infinities and huge numbers that attention masks hold.
  const at::Tensor wide = flat.to(at::kDouble);
  const at::Tensor tame = wide.where(wide.abs().lt(1e30), 0);
  totals.sum += tame.where(tame.gt(0), tame.mul(0.5)).sum().item<double>();
  totals.squares += tame.dot(tame).item<double>();
}

void Tracer::Describe(v1::Trace& trace, bool with_stages) const {
  // An operator trace travels in one message, so a very long one leaves out its last micro-batches.
  constexpr int kMostEntries = 500'000;
  if (with_stages) trace.mutable_stages()->Assign(stages_.begin(), stages_.end());
  std::multimap<int64_t, const std::pair<const Key, Totals>*> by_tile;
  for (const auto& entry : totals_) by_tile.emplace(entry.first.first_row, &entry);
  for (const auto& [first_row, found] : by_tile) {
    if (trace.entries_size() == kMostEntries) break;
    const auto& [key, totals] = *found;
    v1::Trace::Entry& entry = *trace.add_entries();
    entry.set_stage(key.stage);
    entry.set_pass(key.pass);
    entry.set_first_row(first_row);
    entry.set_slice(key.slices[kTensorCut]);
    entry.set_slab(key.slices[kSpatialCut]);
    entry.set_is_logical(key.is_logical);
    entry.set_fingerprint(totals.fingerprint);
    entry.set_elements(totals.elements);
    entry.set_sum(totals.sum);
    entry.set_squares(totals.squares);
  }
  for (const auto& [first_row, loss] : losses_) {
    const double count = targets_.at(first_row);
    if (count > 0) (*trace.mutable_tile_losses())[first_row] = loss / count;
  }
}

std::vector<int64_t> Tracer::Fingerprints() const {
  const size_t count = stages_.size();
  std::vector<uint64_t> sums(3 * count);
  for (const auto& [key, totals] : totals_) {
    const size_t position = key.pass == Operator::BACKWARD    ? 3 * count - 1 - key.stage
                            : key.pass == Operator::RECOMPUTE ? count + key.stage
                                                              : key.stage;
    sums[position] += totals.fingerprint;
  }
  return {sums.begin(), sums.end()};
}

Operator Tracer::OperatorAt(size_t position) const {
  const size_t count = stages_.size();
  Operator found =
      stages_[position < 2 * count ? position % count : 3 * count - 1 - position].operator_();
  found.set_pass(static_cast<Pass>(Operator::FORWARD + position / count));
  return found;
}

}  // namespace lockstep
