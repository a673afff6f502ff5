#include "worker/engine/plan/activations.h"

#include <algorithm>
#include <map>
#include <set>

#include "worker/engine/graph/autocast.h"

namespace lockstep {
namespace {

using Names = std::set<std::string_view>;

const Names kSaveNothing = {"add",
                            "cat",
                            "clone",
                            "constant_pad_nd",
                            "contiguous",
                            "copy",
                            "embedding",
                            "index",
                            "masked_fill",
                            "mean",
                            "neg",
                            "pad",
                            "repeat",
                            "roll",
                            "rotate",
                            "move",
                            "embedding_slice",
                            "gather_tiles",
                            "rsub",
                            "stack",
                            "sub",
                            "sum",
                            "to",
                            "type_as",
                            "upsample_bilinear2d",
                            "upsample_nearest2d",
                            "where",
                            "dropout",
                            "cross_entropy_loss"};
const Names kSaveResult = {"exp",     "log_softmax", "relu", "rsqrt",
                           "sigmoid", "softmax",     "sqrt", "tanh"};
// Each of their first two arguments is saved for the gradient of the other.
const Names kProducts = {"bmm", "linear", "matmul", "mm", "mul"};

// Under autocast they give fp32 whatever they read.
const Names kWiden = {"class_statistics",
                      "cross_entropy_loss",
                      "exp",
                      "group_norm",
                      "layer_norm",
                      "log_softmax",
                      "pow",
                      "rms_norm",
                      "softmax",
                      "sum"};

bool HasType(const c10::IValue& value, at::ScalarType dtype) {
  return value.isTensor() && value.toTensor().scalar_type() == dtype;
}

// What a node costs besides its results.
struct Cost {
  std::vector<ValueId> saved;
  int64_t hidden = 0;            // Saved, but no value of the graph.
  int64_t forward_scratch = 0;   // Held only while it runs.
  int64_t backward_scratch = 0;  // Besides the gradients of its results and arguments.
};

class Estimator {
 public:
  Estimator(const Graph& graph, const Flow& flow, Values values, bool has_autocast)
      : has_autocast_(has_autocast),
        graph_(graph),
        flow_(flow),
        values_(std::move(values)),
        needs_gradient_(graph_.values),
        blocks_(graph_.values, -1) {
    for (const State& state : graph_.state) {
      needs_gradient_[state.value] = state.role == State::kParameter && state.requires_grad;
    }
  }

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

  static bool Drops(const Node& node, const char* probability) {
    const c10::IValue& p = FindArgument(node, probability)->constant;
    return p.isScalar() && !p.toScalar().equal(0);
  }

  // Whether the result lies in the first argument's memory.
  bool IsView(const Node& node) const {
    if (BaseName(node) == "move") return node.move.kind == Move::kFanOut;
    if (node.arguments.empty() || node.results.empty() ||
        node.op.schema().arguments()[0].alias_info() == nullptr)
      return false;
    const std::string_view name = BaseName(node);
    if (name == "dropout") return !Drops(node, "p");
    return name != "to" || Bytes(node.results[0]) == Bytes(node.arguments[0].value);
  }

  Cost AttentionCost(const Node& node) const {
    const at::Tensor& query = values_[node.arguments[0].value].toTensor();
    const at::Tensor& key = values_[node.arguments[1].value].toTensor();
    const int64_t wide = Bytes(node.arguments[0].value) / query.size(-2) * key.size(-2);
    const int64_t scores = wide / query.size(-1) * query.size(-2);
    if (Drops(node, "dropout_p")) return {{}, 3 * scores + 3 * wide, scores, scores};
    if (Bytes(node.arguments[1].value) < wide)
      return {{node.arguments[0].value, node.results[0]}, 2 * wide};
    return {{node.arguments[0].value, node.arguments[1].value, node.arguments[2].value,
             node.results[0]}};
  }

  Cost CostOf(const Node& node) const {
    const std::string_view name = BaseName(node);
    const std::vector<ValueId> reads = ValuesOf(node);
    const int64_t first = Bytes(reads[0]);
    if (name == "attention") return AttentionCost(node);
    if (name == "dropout") return {.saved = {}, .hidden = Drops(node, "p") ? first : 0};
    if (node.op.schema().name() == "lockstep::cross_entropy_loss" || name == "class_statistics")
      return {{reads[0]}};
    if (name == "cross_entropy_loss")
      return {.saved = {}, .hidden = first, .backward_scratch = first};
    if (name.starts_with("max_pool")) return {{reads[0]}, 2 * Bytes(node.results[0])};
    if (name.starts_with("conv") && reads.size() > 1) {
      // oneDNN works on copies in a layout of its own.
      const int64_t result = Bytes(node.results[0]);
      return {reads, 0, result + Bytes(reads[1]), first + result + 2 * Bytes(reads[1])};
    }
    if (kSaveResult.contains(name)) return {node.results};
    if (kProducts.contains(name)) {
      Cost cost;
      for (size_t i = 0; i < 2 && reads.size() > 1; ++i) {
        if (needs_gradient_[reads[1 - i]]) cost.saved.push_back(reads[i]);
      }
      return cost;
    }
    const bool is_in_place = node.op.schema().is_mutable();
    if (kSaveNothing.contains(name) || (IsView(node) && !is_in_place)) return {};
    return {reads, is_in_place ? first : 0};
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
    const bool is_recorded =
        BaseName(node) == "watch" ||
        (node.records_gradient &&
         std::ranges::any_of(ValuesOf(node), [&](ValueId id) { return needs_gradient_[id]; }));
    for (const ValueId result : node.results) {
      needs_gradient_[result] = is_recorded && values_[result].isTensor() &&
                                values_[result].toTensor().is_floating_point();
      const ValueId base = IsView(node) ? ValuesOf(node)[0] : -1;
      blocks_[result] = base >= 0 ? blocks_[base] : std::ssize(storage_);
      if (base < 0) storage_.push_back({Bytes(result)});
      Hold(result, 1);
    }
    if (!node.results.empty() && needs_gradient_[node.results[0]]) {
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
      if (needs_gradient_[value] && gradients_.insert(value).second) Change(Bytes(value));
    }
    Change(0, cost.backward_scratch);
    for (const ValueId result : node.results) DropGradient(result);
    for (const ValueId value : cost.saved) Hold(value, -1);
    Change(-cost.hidden);
  }

  bool has_autocast_;
  const Graph& graph_;
  const Flow& flow_;
  Values values_;
  std::vector<bool> needs_gradient_;
  std::vector<int64_t> blocks_;  // Of each value, in `storage_`; -1 for inputs and state.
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
    const std::string_view name = BaseName(node);
    std::vector<ValueId> reads = ValuesOf(node);
    if (name == "rotate" || name == "batch_norm") reads.resize(1);
    const auto reads_any = [&](at::ScalarType dtype) {
      return std::ranges::any_of(reads,
                                 [&](ValueId value) { return HasType(shapes[value], dtype); });
    };
    if (NarrowsArguments(node) || name == "attention" ||
        (reads_any(at::kBFloat16) && !reads_any(at::kFloat) && !kWiden.contains(name) &&
         name != "to"))
      std::ranges::for_each(node.results, shrink);
  }
  return shapes;
}

std::vector<UnitMemory> EstimateActivations(const Graph& graph, const Flow& flow,
                                            const Values& shapes, bool has_autocast) {
  return Estimator(graph, flow, shapes, has_autocast).Run();
}

}  // namespace lockstep
