#include "worker/engine/plan/activations.h"

#include <algorithm>
#include <map>
#include <set>

#include "worker/engine/graph/autocast.h"
#include "worker/engine/ops/attention.h"
#include "worker/engine/ops/delta_rule.h"
#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/ops/head.h"

namespace lockstep {
namespace {

using Saves = OperatorTraits::Saves;

bool HasType(const c10::IValue& value, at::ScalarType dtype) {
  return value.isTensor() && value.toTensor().scalar_type() == dtype;
}

// The memory that a node needs besides that of its results.
struct Cost {
  std::vector<ValueId> saved;
  int64_t hidden = 0;            // Saved for backward, but not a value of the graph.
  int64_t forward_scratch = 0;   // Held only while the forward runs.
  int64_t backward_scratch = 0;  // Held by the backward, besides the gradients.
};

class Estimator {
 public:
  Estimator(const Graph& graph, const Flow& flow, Values values, bool has_autocast, Kernels kernels,
            ExpertSharing peers)
      : peers_(peers),
        has_autocast_(has_autocast),
        is_on_gpu_(kernels == Kernels::kGpu),
        is_portable_(kernels == Kernels::kPortable),
        graph_(graph),
        flow_(flow),
        values_(std::move(values)),
        reach_(graph),
        blocks_(graph_.values, -1) {}

  std::vector<UnitMemory> Run() {
    std::vector<UnitMemory> units(graph_.units.size());
    for (size_t unit = 0; unit < units.size(); ++unit) {
      const int64_t start = peak_ = held_;
      for (int node = graph_.units[unit].begin; node < graph_.units[unit].end; ++node)
        Forward(node);
      for (const ValueId output : flow_.units[unit].outputs) Hold(output, 1);
      units[unit] = {0, peak_ - start, held_ - start, 0};
      for (const ValueId output : flow_.units[unit].outputs) units[unit].outputs += Bytes(output);
    }
    for (size_t unit = units.size(); unit-- > 0;) {
      const int64_t start = peak_ = held_;
      for (int node = graph_.units[unit].end; node-- > graph_.units[unit].begin;) Backward(node);
      for (const ValueId output : flow_.units[unit].outputs) Hold(output, -1);
      for (const int parameter : flow_.units[unit].parameters)
        DropGradient(graph_.state[parameter].value);
      units[unit].backward_peak = peak_ - start;
    }
    return units;
  }

 private:
  struct Block {
    int64_t bytes = 0;
    int holders = 0;
  };

  int64_t Bytes(ValueId value) const {
    return value >= 0 && values_[value].isTensor()
               ? static_cast<int64_t>(values_[value].toTensor().nbytes())
               : 0;
  }

  // Whether the result lies in the first argument's memory.
  bool IsView(const Node& node) const {
    using Kind = OperatorTraits::Kind;
    if (node.op.Is(Kind::kMove)) return node.move.kind == Move::kFanOut;
    if (node.arguments.empty() || node.results.empty() ||
        node.op.schema().arguments()[0].alias_info() == nullptr)
      return false;
    if (node.op.Is(Kind::kDropout)) return !DrawsInTraining(node);
    return !node.op.Is(Kind::kCast) || Bytes(node.results[0]) == Bytes(node.arguments[0].value);
  }

  Cost AttentionCost(const Node& node) const {
    const at::Tensor& query = values_[node.arguments[0].value].toTensor();
    const at::Tensor& key = values_[node.arguments[1].value].toTensor();
    const int64_t wide = Bytes(node.arguments[0].value) / query.size(-2) * key.size(-2);
    const int64_t scores = wide / query.size(-1) * query.size(-2);
    const int64_t window = ArgumentNamed(node, "window").constant.toInt();
    const bool is_windowed = window > 0 && window < query.size(-2);
    // A GPU has no fused kernel for fp64. Only with a window is attention sure to run in blocks.
    const bool is_unfused = is_on_gpu_ && query.scalar_type() == at::kDouble &&
                            !(is_windowed && query.size(-2) > kAttentionBlock);
    if (is_unfused || (!is_portable_ && KeepsScores(node, query.size(-2))))
      return {{}, 3 * scores + 3 * wide, scores, scores};
    const bool may_repeat_keys = is_on_gpu_ || (is_windowed && !is_portable_);
    if (may_repeat_keys && Bytes(node.arguments[1].value) < wide)
      return {{node.arguments[0].value, node.results[0]}, 2 * wide};
    return {{node.arguments[0].value, node.arguments[1].value, node.arguments[2].value,
             node.results[0]}};
  }

  Cost DeltaRuleCost(const Node& node) const {
    // Autograd keeps about this many tensors of the keys' size for the segment that it is in.
    constexpr int64_t kTensorsOfSegment = 24;
    const at::Tensor& key = values_[node.arguments[1].value].toTensor();
    const int64_t length = key.size(1);
    const int64_t of_token = key.numel() / length * std::max<int64_t>(key.element_size(), 4);
    const int64_t state = of_token * values_[node.results[0]].toTensor().size(-1);
    const int64_t scratch = kTensorsOfSegment * of_token * std::min(length, kDeltaSegmentTokens);
    return {ValuesOf(node), ((length - 1) / kDeltaSegmentTokens + 1) * state, scratch / 2, scratch};
  }

  // It assumes that the rank's experts get as many routed rows as its own tokens give.
  Cost ExpertsCost(const Node& node) const {
    const auto stack = [&](size_t argument) { return node.arguments[argument].value; };
    const at::Tensor& result = values_[node.results[0]].toTensor();
    const at::Tensor& up = values_[stack(kExpertsUp)].toTensor();
    const int64_t rows = values_[stack(kExpertsChoices)].toTensor().numel();
    const int64_t outer = rows * result.size(1) * result.element_size();
    const int64_t inner = rows * (up[0].numel() / result.size(1)) * result.element_size();
    const int64_t kept = (reach_.Reaches(stack(kExpertsUp)) ? 2 : 1) * outer + inner;
    // The rows that leave the rank and those that arrive exist side by side.
    const int64_t in_transit = peers_.ranks > 1 ? 2 * outer * (peers_.ranks - 1) / peers_.ranks : 0;
    int64_t further_gradients = 0;
    for (const size_t argument : {kExpertsUp, kExpertsDown}) {
      if (peers_.ranks == 1 || !reach_.Reaches(stack(argument))) continue;
      const at::Tensor& matrices = values_[stack(argument)].toTensor();
      further_gradients +=
          peers_.sums * matrices.numel() * std::max<int64_t>(matrices.element_size(), 4) -
          Bytes(stack(argument));
    }
    return {{stack(kExpertsWeights)},
            kept + 3 * rows * 8,
            in_transit,
            outer + inner / 2 + in_transit + further_gradients};
  }

  Cost HeadCost(const Node& node) const {
    const ValueId input = node.arguments[0].value;
    const ValueId weight = node.arguments[1].value;
    const at::Tensor& tokens = values_[input].toTensor();
    const int64_t classes = values_[weight].toTensor().size(0);
    const int64_t rows =
        std::min(tokens.numel() / tokens.size(-1), HeadBlockRows(classes, is_on_gpu_));
    // A block has its logits and their gradient, and the weight may need a cast.
    int64_t scratch = 2 * rows * classes * (has_autocast_ ? 2 : tokens.element_size());
    if (values_[weight].toTensor().element_size() != (has_autocast_ ? 2 : tokens.element_size()))
      scratch += values_[weight].toTensor().numel() * (has_autocast_ ? 2 : tokens.element_size());
    if (BaseName(node) != "head_loss") return {{input}, 0, scratch / 2, scratch};
    // The forward makes the weight's gradient, which the estimate counts from the backward on.
    return {{input}, 0, scratch + (reach_.Reaches(weight) ? Bytes(weight) : 0)};
  }

  Cost CostOf(const Node& node) const {
    const std::vector<ValueId> reads = ValuesOf(node);
    const int64_t first = Bytes(reads[0]);
    const int64_t result = Bytes(node.results[0]);
    switch (node.op.traits().saves) {
      case Saves::kNothing:
        return {};
      case Saves::kResults:
        return {node.results};
      case Saves::kFirstArgument:
        return {{reads[0]}};
      case Saves::kOtherFactor: {
        Cost cost;
        for (size_t i = 0; i < 2 && reads.size() > 1; ++i) {
          if (reach_.Reaches(reads[1 - i])) cost.saved.push_back(reads[i]);
        }
        return cost;
      }
      case Saves::kDropoutMask:
        return {.saved = {}, .hidden = DrawsInTraining(node) ? first : 0};
      case Saves::kLogProbabilities:
        return {.saved = {}, .hidden = first, .backward_scratch = first};
      case Saves::kInputAndIndices:
        return {{reads[0]}, 2 * result};
      case Saves::kConvolution:
        if (reads.size() < 2) break;
        // oneDNN works on copies in a layout of its own.
        return {reads, 0, result + Bytes(reads[1]), first + result + 2 * Bytes(reads[1])};
      case Saves::kAttention:
        return AttentionCost(node);
      case Saves::kDeltaRule:
        return DeltaRuleCost(node);
      case Saves::kExperts:
        return ExpertsCost(node);
      case Saves::kHeadBlocks:
        return HeadCost(node);
      case Saves::kArguments:
        break;
    }
    if (node.op.schema().is_mutable()) return {reads, first};
    return IsView(node) ? Cost() : Cost{reads};
  }

  // A product saves the 16-bit copy of an argument, and not the argument. Its readers share it.
  void SaveCasts(Cost& cost) {
    std::erase_if(cost.saved, [&](ValueId value) {
      if (!HasType(values_[value], at::kFloat)) return false;
      if (cast_.insert(value).second) cost.hidden += Bytes(value) / 2;
      return true;
    });
  }

  void Change(int64_t bytes, int64_t scratch = 0) {
    held_ += bytes;
    peak_ = std::max(peak_, held_ + scratch);
  }

  void Hold(ValueId value, int change) {
    if (blocks_[value] < 0) return;
    Block& block = storage_[blocks_[value]];
    const bool was_held = block.holders > 0;
    block.holders += change;
    if (was_held != (block.holders > 0)) Change(was_held ? -block.bytes : block.bytes);
  }

  void Forward(int index) {
    const Node& node = graph_.nodes[index];
    const bool has_backward = reach_.Visit(node, values_);
    for (const ValueId result : node.is_eval_only ? std::vector<ValueId>() : node.results) {
      const ValueId base = IsView(node) ? ValuesOf(node)[0] : -1;
      blocks_[result] = base >= 0 ? blocks_[base] : std::ssize(storage_);
      if (base < 0) storage_.push_back({Bytes(result)});
      Hold(result, 1);
    }
    if (has_backward && !node.results.empty() && values_[node.results[0]].isTensor() &&
        reach_.Reaches(node.results[0])) {
      Cost& cost = costs_[index] = CostOf(node);
      if (has_autocast_ && NarrowsArguments(node)) SaveCasts(cost);
      for (const ValueId value : cost.saved) Hold(value, 1);
      Change(cost.hidden, cost.forward_scratch);
    }
    for (const ValueId value : flow_.last_reads[index]) Hold(value, -1);
  }

  void DropGradient(ValueId value) {
    if (gradients_.erase(value) > 0) Change(-Bytes(value));
  }

  void Backward(int index) {
    if (!costs_.contains(index)) return;
    const Node& node = graph_.nodes[index];
    const Cost& cost = costs_[index];
    // A view's gradient is a view too, so the new one replaces the old.
    if (IsView(node))
      std::ranges::for_each(node.results, std::bind_front(&Estimator::DropGradient, this));
    for (const ValueId value : ValuesOf(node)) {
      if (reach_.Reaches(value) && gradients_.insert(value).second) Change(Bytes(value));
    }
    Change(0, cost.backward_scratch);
    for (const ValueId result : node.results) DropGradient(result);
    for (const ValueId value : cost.saved) Hold(value, -1);
    Change(-cost.hidden);
  }

  ExpertSharing peers_;
  bool has_autocast_;
  bool is_on_gpu_;
  bool is_portable_;
  const Graph& graph_;
  const Flow& flow_;
  Values values_;
  GradientReach reach_;
  // For each value, the index of its memory in `storage_`, or -1 for an input or the state.
  std::vector<int64_t> blocks_;
  std::vector<Block> storage_;
  std::map<int, Cost> costs_;
  std::set<ValueId> gradients_;
  std::set<ValueId> cast_;
  int64_t held_ = 0;
  int64_t peak_ = 0;
};

}  // namespace

Values UnderAutocast(const Graph& graph, Values shapes, const std::vector<int>& narrow) {
  const auto shrink = [&](ValueId value) {
    if (HasType(shapes[value], at::kFloat))
      shapes[value] = shapes[value].toTensor().to(at::kBFloat16);
  };
  for (const int parameter : narrow) shrink(graph.state[parameter].value);
  for (const Node& node : graph.nodes) {
    using Autocast = OperatorTraits::Autocast;
    const Autocast policy = node.op.traits().autocast;
    std::vector<ValueId> reads = ValuesOf(node);
    if (policy == Autocast::kFollowsFirst) reads.resize(1);
    const auto reads_any = [&](at::ScalarType dtype) {
      return std::ranges::any_of(reads,
                                 [&](ValueId value) { return HasType(shapes[value], dtype); });
    };
    const bool is_narrowed = node.follows_autocast && (policy == Autocast::kNarrowsArguments ||
                                                       policy == Autocast::kNarrowsResult);
    if (is_narrowed || (policy != Autocast::kKeepsResultDtype && reads_any(at::kBFloat16) &&
                        !reads_any(at::kFloat)))
      std::ranges::for_each(node.results, shrink);
  }
  return shapes;
}

std::vector<UnitMemory> EstimateActivations(const Graph& graph, const Flow& flow,
                                            const Values& shapes, bool has_autocast,
                                            Kernels kernels, ExpertSharing peers) {
  return Estimator(graph, flow, shapes, has_autocast, kernels, peers).Run();
}

}  // namespace lockstep
