#include "worker/engine/rows/analysis.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/rows/numbers.h"
#include "worker/engine/rows/rule.h"

namespace lockstep {
namespace {

// Says why a node cannot run on each micro-batch alone. It continues the node's name, and is empty
// if the node can.
using Obstacle = std::string_view;

constexpr Obstacle kRelatesRows = "relates the rows of a batch to one another";

bool ReturnsTensors(const Node& node) {
  return std::ranges::any_of(node.op.schema().returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TensorType::Kind;
  });
}

// The archive has no record of the model's tensors, nor of the values that the importer has added.
// Each of those has the shape of the tensor that it is made from, or else of the one that it
// becomes.
RecordedShapes WithAllShapes(const Graph& graph, RecordedShapes shapes) {
  for (const State& state : graph.state) {
    RecordedShapes::Shape shape = {state.dtype};
    for (const int64_t size : state.shape) shape.dims.push_back({size});
    shapes.Record(state.value, std::move(shape));
  }
  std::vector<bool> is_tensor(graph.values);
  for (const Node& node : graph.nodes) {
    if (node.results.empty() || !ReturnsTensors(node)) continue;
    is_tensor[node.results[0]] = true;
    if (shapes.Find(node.results[0]) == nullptr && shapes.Find(node.arguments[0].value) != nullptr)
      shapes.Copy(node.arguments[0].value, node.results[0]);
  }
  for (const Node& node : graph.nodes | std::views::reverse) {
    const ValueId first = node.arguments.empty() ? -1 : node.arguments[0].value;
    if (first >= 0 && is_tensor[first] && shapes.Find(first) == nullptr && !node.results.empty() &&
        shapes.Find(node.results[0]) != nullptr)
      shapes.Copy(node.results[0], first);
  }
  return shapes;
}

// Whether the operator reads no more than the sizes and the dtype of this argument.
bool ReadsOnlyShape(const Node& node, size_t argument) {
  const std::string_view name = BaseName(node);
  return RowRuleOf(node) == RowRule::kFromSizes ||
         (argument > 0 && (name == "to" || name.ends_with("_as")));
}

bool Writes(const Node& node, size_t argument) {
  const c10::AliasInfo* alias = node.op.schema().arguments()[argument].alias_info();
  return alias != nullptr && alias->isWrite();
}

// Whether the mean of the node's results over the micro-batches is its result for the mean of
// `terms`, which are those of its operands that are kTerm.
bool CommutesWithMean(const Node& node, const std::vector<RowOperand>& terms) {
  const RowRule rule = RowRuleOf(node);
  if (node.op.traits().is_affine || rule == RowRule::kView || rule == RowRule::kPermutation ||
      rule == RowRule::kExpand || rule == RowRule::kRepeat)
    return true;
  if (terms.size() > 1 || BaseName(node) == "cdist") return false;
  if (BaseName(node) == "div") {
    const Argument* rounding = FindArgument(node, "rounding_mode");
    return terms[0].argument == 0 && (rounding == nullptr || rounding->constant.isNone());
  }
  return node.op.traits().is_linear || rule == RowRule::kLinear || rule == RowRule::kProduct ||
         rule == RowRule::kEinsum;
}

class RowAnalysis {
 public:
  RowAnalysis(const Graph& graph, const RecordedShapes& shapes, bool may_gather)
      : graph_(graph),
        aliases_(graph),
        example_{WithAllShapes(graph, shapes)},
        may_gather_(may_gather),
        makers_(graph.values, -1) {
    example_.rows = example_.Size(graph.inputs[0].value, 0);
    TORCH_CHECK(example_.rows > 0, "its example has no rows");
    example_.is_fixed = HasFixedBatch(graph, shapes);
    std::vector<ValueId> wanted = {graph.loss};
    for (const State& state : graph.state) wanted.push_back(state.value);
    for (const int index : Slice(graph, wanted)) affect_result_.insert(index);
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      for (const ValueId result : graph.nodes[index].results) makers_[result] = index;
    }
    for (const int index : Slice(graph, {graph.loss})) {
      affect_loss_.insert(index);
      if (graph.count && graph.nodes[index].op.Is(OperatorTraits::Kind::kClassLoss))
        counted_ = index;
    }
  }

  // A node that joins `whole` may draw earlier nodes in, whose other readers must then be seen
  // again.
  RowPlan Run() {
    do {
      must_repeat_ = false;
      Start();
      for (int index = 0; index < std::ssize(graph_.nodes) && plan_.obstacle.empty(); ++index)
        Visit(index);
    } while (must_repeat_ && plan_.obstacle.empty());
    if (plan_.obstacle.empty() && example_.is_fixed && plan_.roles[graph_.loss].has_bare_sum) {
      plan_.obstacle =
          "the loss has a sum over the rows, and the archive's fixed batch size hides whether that "
          "is divided by their number";
    }
    return std::move(plan_);
  }

 private:
  void Start() {
    plan_ = {.obstacle = {},
             .remark = {},
             .roles = std::vector<RowRole>(graph_.values),
             .reductions = {},
             .masks = {},
             .use_sizes = {},
             .whole = std::move(plan_.whole),
             .dropped = {},
             .places = {}};
    follows_inputs_.assign(graph_.values, true);
    written_from_model_.clear();
    example_.symbols.clear();
    for (const State& state : graph_.state)
      follows_inputs_[state.value] = state.role == State::kConstant;
    for (const Input& input : graph_.inputs) {
      plan_.roles[input.value] = {RowRole::kRows};
      for (const std::string& symbol : example_.Shape(input.value).dims.at(0).symbols)
        example_.symbols[symbol] = -1;
    }
  }

  bool FollowsInputs(ValueId value) const {
    return follows_inputs_[value] && !written_from_model_.contains(aliases_.Root(value));
  }

  bool AnyRead(const Node& node, bool RowRole::* flag) const {
    return std::ranges::any_of(ValuesOf(node),
                               [&](ValueId value) { return plan_.roles[value].*flag; });
  }

  void Visit(int index) {
    const Node& node = graph_.nodes[index];
    const bool reads_whole = AnyRead(node, &RowRole::is_whole);
    // A causal mask has no shape, and serves only the attention of the rows that it is made from.
    if (node.op.Is(OperatorTraits::Kind::kCausalMask)) return;
    if (!affect_result_.contains(index)) {
      if (reads_whole) plan_.dropped.insert(index);
      for (const ValueId result : node.results) plan_.roles[result].is_whole = reads_whole;
      return;
    }
    bool follows =
        std::ranges::all_of(ValuesOf(node), std::bind_front(&RowAnalysis::FollowsInputs, this));
    bool is_whole = reads_whole || plan_.whole.contains(index);
    if (const Obstacle obstacle = is_whole ? "" : Derive(index, follows); !obstacle.empty()) {
      if (!may_gather_) {
        LeaveLocal(index, absl::StrCat(Describe(node), " ", obstacle));
        return;
      }
      is_whole = true;
    }
    if (is_whole) MakeWhole(index);
    follows = follows && !is_whole;
    for (const ValueId result : node.results) follows_inputs_[result] = follows;
    for (size_t i = 0; i < node.arguments.size() && !follows; ++i) {
      if (!Writes(node, i) || aliases_.final_writers().contains(index)) continue;
      for (const ValueId value : ValuesOf(node.arguments[i]))
        written_from_model_.insert(aliases_.Root(value));
    }
    NotePlace(index);
  }

  // Notes that the node's results are those of one micro-batch. If only buffers depend on them, the
  // loss can still be the whole batch's.
  void LeaveLocal(int index, std::string cause) {
    std::string& note = affect_loss_.contains(index) ? plan_.obstacle : plan_.remark;
    if (note.empty()) note = std::move(cause);
    plan_.use_sizes.erase(index);
    plan_.reductions.erase(index);
    for (const ValueId result : graph_.nodes[index].results)
      plan_.roles[result] = {RowRole::kLocal};
  }

  void NotePlace(int index) {
    const Node& node = graph_.nodes[index];
    if (!DrawsInTraining(node) && !node.op.Is(OperatorTraits::Kind::kBatchNorm)) return;
    const RowRole& role = plan_.roles[node.results.at(0)];
    const RowPlace place = role.kind == RowRole::kRows
                               ? RowPlace{role.rows.dim, std::max<int64_t>(role.rows.repeats, 1)}
                               : RowPlace{RowPlace::kNowhere};
    if (!role.rows.is_selected()) {
      if (place != RowPlace()) plan_.places[index] = place;
    } else if (DrawsInTraining(node) && plan_.remark.empty()) {
      plan_.remark = Describe(node) + " draws random numbers for elements that the data selects";
    }
  }

  // Gives the node's results their roles, for a node that runs on each micro-batch alone.
  Obstacle Derive(int index, bool follows_inputs) {
    const Node& node = graph_.nodes[index];
    if (const std::optional<RowRole> number = RoleOfNumber(node, example_, plan_.roles)) {
      plan_.roles[node.results.at(0)] = *number;
      return "";
    }
    RowContext context = {node, index, example_, plan_.roles, {}};
    if (const Obstacle obstacle = ReadArguments(context); !obstacle.empty()) return obstacle;
    const bool reads_term = std::ranges::any_of(context.operands, [](const RowOperand& operand) {
      return operand.role.kind == RowRole::kTerm;
    });
    const Obstacle obstacle = reads_term && RowRuleOf(node) != RowRule::kLikeFirst
                                  ? DeriveFromTerms(context)
                                  : Apply(context, EffectOnRows(context), follows_inputs);
    return obstacle.empty() ? CheckWrites(index) : obstacle;
  }

  Obstacle ReadArguments(RowContext& context) {
    const Node& node = context.node;
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      for (const ValueId value : ValuesOf(node.arguments[i])) {
        const RowRole& role = plan_.roles[value];
        if (role.kind == RowRole::kLocal) return kRelatesRows;
        if (example_.shapes.Find(value) != nullptr) {
          if (!ReadsOnlyShape(node, i))
            context.operands.push_back({value, i, example_.shapes.DimsOf(value), role});
        } else if (role.kind == RowRole::kSize && TakesAsSize(node, i)) {
          if (!role.is_proportional) return kRelatesRows;
          context.takes_row_size = true;
        } else if (role.kind == RowRole::kSize) {
          if (role.rows.is_selected()) return "computes with the size of a selection";
          plan_.use_sizes.insert(context.index);
        }
      }
    }
    return "";
  }

  Obstacle DeriveFromTerms(const RowContext& context) {
    const Node& node = context.node;
    std::vector<RowOperand> terms;
    RowRole role = {RowRole::kTerm};
    for (const RowOperand& operand : context.operands) {
      if (operand.has_rows()) return "applies a sum over the batch to its rows";
      if (operand.role.kind == RowRole::kTerm) terms.push_back(operand);
      role.has_bare_sum = role.has_bare_sum || operand.role.has_bare_sum;
    }
    if (context.takes_row_size || node.results.empty() || !CommutesWithMean(node, terms) ||
        !example_.shapes.IsFloating(node.results[0]) || !example_.RowDims(node.results[0]).empty())
      return "is not linear in a sum over the batch";
    if (!node.op.traits().is_affine && AnyRead(node, &RowRole::has_total))
      role.has_bare_sum = false;
    for (const ValueId result : node.results) plan_.roles[result] = role;
    return "";
  }

  Obstacle Apply(const RowContext& context, const RowEffect& effect, bool follows_inputs) {
    switch (effect.kind) {
      case RowEffect::kRelates:
        return kRelatesRows;
      case RowEffect::kUnknown:
        return "is not known to keep the rows of a batch apart";
      case RowEffect::kIgnores:
        for (const ValueId result : context.node.results)
          plan_.roles[result] = {.has_total = AnyRead(context.node, &RowRole::has_total)};
        return "";
      case RowEffect::kKeeps:
        return Keep(context, effect);
      default:
        return Reduce(context, effect, follows_inputs);
    }
  }

  // The recorded sizes check each rule: the rows must lie where it says, and nowhere else.
  bool HasRowsAt(ValueId value, const RowLayout& rows) const {
    if (rows.dim >= example_.shapes.DimsOf(value)) return false;
    if (example_.is_fixed && !rows.is_selected())
      return example_.Size(value, rows.dim) % example_.rows == 0;
    return example_.RowDims(value) == std::vector{rows.dim};
  }

  Obstacle Keep(const RowContext& context, const RowEffect& effect) {
    const std::vector<ValueId>& results = context.node.results;
    if (results.empty()) return kRelatesRows;
    if (effect.mask >= 0) {
      for (const std::string& symbol : example_.Shape(results[0]).dims.at(effect.rows.dim).symbols)
        example_.symbols.try_emplace(symbol, context.index);
      if (FollowsInputs(effect.mask)) plan_.masks[context.index] = effect.mask;
    }
    if (!HasRowsAt(results[0], effect.rows)) return kRelatesRows;
    for (size_t i = 0; i < results.size(); ++i) {
      const RowLayout rows =
          effect.rows.At(i > 0 ? effect.later_dim.value_or(effect.rows.dim) : effect.rows.dim);
      RowRole& role = plan_.roles[results[i]] = {};
      if (rows.dim == RowPlace::kNowhere) continue;
      role = {HasRowsAt(results[i], rows) ? RowRole::kRows : RowRole::kLocal, rows};
      if (i == effect.positions_result) role.positions = effect.positions;
    }
    return "";
  }

  Obstacle Reduce(const RowContext& context, const RowEffect& effect, bool follows_inputs) {
    const Node& node = context.node;
    const ValueId result = context.result();
    if (node.results.size() > 1 || !example_.RowDims(result).empty()) return kRelatesRows;
    if (context.index == counted_) {
      plan_.roles[result] = {RowRole::kTerm};
      return "";
    }
    if (!follows_inputs && !example_.shapes.IsFloating(result))
      return "counts something over the batch that depends on the parameters";
    RowReduction reduction = {RowReduction::kSum, effect.rows.selection, follows_inputs};
    if (effect.kind == RowEffect::kAverages) {
      const std::optional<RowReduction::Form> form = FormOfMean(context, effect.rows);
      if (!form) return "divides by a count that depends on the parameters";
      reduction.form = *form;
    }
    if (reduction.form != RowReduction::kMean || follows_inputs)
      plan_.reductions[context.index] = reduction;
    plan_.roles[result] = {.kind = follows_inputs ? RowRole::kCommon : RowRole::kTerm,
                           .has_total = follows_inputs,
                           .has_bare_sum = !follows_inputs && effect.kind == RowEffect::kSums};
    return "";
  }

  // Returns nothing if the mean's count cannot be known before the pass.
  std::optional<RowReduction::Form> FormOfMean(const RowContext& context,
                                               const RowLayout& rows) const {
    if (context.node.op.Is(OperatorTraits::Kind::kClassLoss) &&
        !example_.shapes.IsFloating(context.operands.at(1).value)) {
      const bool is_known = std::ranges::all_of(
          context.operands | std::views::drop(1),
          [&](const RowOperand& operand) { return FollowsInputs(operand.value); });
      return is_known ? std::optional(RowReduction::kMeanOfTargets) : std::nullopt;
    }
    if (!rows.is_selected()) return RowReduction::kMean;
    if (plan_.masks.contains(rows.selection)) return RowReduction::kMeanOfSelection;
    return std::nullopt;
  }

  // The other aliases of a written tensor keep their roles, so a write must not change the role.
  Obstacle CheckWrites(int index) const {
    const Node& node = graph_.nodes[index];
    if (!node.op.schema().is_mutable() || aliases_.final_writers().contains(index) ||
        node.op.Is(OperatorTraits::Kind::kBatchNorm))
      return "";
    // A write with no result is one of the importer's copies into a buffer.
    const RowRole& after =
        plan_.roles[node.results.empty() ? ValuesOf(node).back() : node.results[0]];
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      for (const ValueId value :
           Writes(node, i) ? ValuesOf(node.arguments[i]) : std::vector<ValueId>()) {
        const RowRole& before = plan_.roles[value];
        if (before.kind == after.kind && !before.positions &&
            (before.kind != RowRole::kRows || before.rows.MergedWith(after.rows)))
          continue;
        const bool is_buffer =
            std::ranges::count(graph_.state, aliases_.Root(value), &State::value) > 0;
        return is_buffer ? "writes a result of the batch to a buffer" : kRelatesRows;
      }
    }
    return "";
  }

  // Whether the whole batch's value can be had from the micro-batches' when node `reader` runs.
  bool CanGather(ValueId value, int reader) const {
    const RowRole& role = plan_.roles[value];
    if (role.kind == RowRole::kCommon) return true;
    if (role.rows.is_selected()) return false;
    if (role.kind != RowRole::kRows) return role.kind == RowRole::kSize;
    const std::vector<int>& writers = aliases_.Writers(value);
    // The example's `repeats` holds for other data only if no other dynamic size lies in the dim.
    const bool has_fixed_repeats =
        role.rows.repeats <= 1 || example_.Shape(value).dims[role.rows.dim].symbols.size() == 1;
    return !role.positions && has_fixed_repeats && (writers.empty() || writers.back() < reader);
  }

  // Runs the node on the whole batch, and with it the makers of what cannot be gathered for it.
  void MakeWhole(int index) {
    const Node& node = graph_.nodes[index];
    plan_.whole.insert(index);
    plan_.use_sizes.erase(index);
    plan_.reductions.erase(index);
    for (std::vector<int> open = {index}; !open.empty();) {
      const int reader = open.back();
      open.pop_back();
      for (const ValueId value : ValuesOf(graph_.nodes[reader])) {
        if (CanGather(value, reader)) continue;
        if (makers_[value] < 0) {
          plan_.obstacle = Describe(graph_.nodes[reader]) +
                           " needs all rows of an input that the model overwrites";
        } else if (plan_.whole.insert(makers_[value]).second) {
          must_repeat_ = true;
          open.push_back(makers_[value]);
        }
      }
    }
    for (const ValueId result : node.results)
      plan_.roles[result] = {.is_whole = !example_.RowDims(result).empty()};
    if (const std::optional<RowRole> number = RoleOfNumber(node, example_, plan_.roles)) {
      plan_.roles[node.results.at(0)] = {
          .is_whole = number->is_whole || number->kind != RowRole::kCommon,
          .example = number->example};
    }
  }

  const Graph& graph_;
  const Aliases aliases_;
  ExampleBatch example_;
  const bool may_gather_;
  std::vector<int> makers_;
  // The nodes that the loss or a buffer depends on. The others serve assertions, or the count.
  std::set<int> affect_result_;
  std::set<int> affect_loss_;
  // The class loss whose mean SplitMeanLoss has already turned into a sum and a count, or -1.
  int counted_ = -1;

  RowPlan plan_;
  bool must_repeat_ = false;
  // Whether each value was made from the inputs and the constants alone.
  std::vector<bool> follows_inputs_;
  // The roots of the alias sets into which anything else has been written so far.
  std::set<ValueId> written_from_model_;
};

}  // namespace

RowPlan AnalyseRows(const Graph& graph, const RecordedShapes& shapes, bool may_gather) {
  return RowAnalysis(graph, shapes, may_gather).Run();
}

bool HasFixedBatch(const Graph& graph, const RecordedShapes& shapes) {
  return std::ranges::any_of(
      graph.inputs, [&](const Input& input) { return shapes.FixedSize(input.value, 0) > 0; });
}

}  // namespace lockstep
