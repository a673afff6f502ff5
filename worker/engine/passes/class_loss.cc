#include "worker/engine/passes/class_loss.h"

#include <algorithm>
#include <set>

#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/passes/dead_nodes.h"

namespace lockstep {
namespace {

// The way from a linear layer to the logits that a cross-entropy reads.
struct HeadPath {
  const Node* linear = nullptr;
  // Slices of the layer's results that keep all classes, the last one first.
  std::vector<const Node*> slices;
  // The logits are scale × the results, or with a cap, cap × tanh of that.
  double scale = 1;
  std::optional<double> cap;
  // The results of all nodes on the way.
  std::set<ValueId> values;
};

// Returns the positive constant by which a node multiplies its first argument, if it does that.
std::optional<double> FactorOf(const Node& node) {
  const bool divides = node.op.schema().name() == "aten::div";
  if ((!divides && node.op.schema().name() != "aten::mul") || node.arguments.size() != 2 ||
      !node.arguments[1].constant.isScalar())
    return std::nullopt;
  const double number = node.arguments[1].constant.toScalar().toDouble();
  return number > 0 ? std::optional(divides ? 1 / number : number) : std::nullopt;
}

// Whether the node gives the rows of its first argument unchanged and in their order.
bool KeepsLogits(const Node& node, const RecordedShapes& shapes) {
  static const std::set<std::string_view> kNames = {
      "_unsafe_view", "alias", "clone", "contiguous", "flatten", "reshape", "to", "view"};
  const ValueId from = node.arguments[0].value;
  const ValueId to = node.results[0];
  const int64_t classes = shapes.FixedSize(from, shapes.DimsOf(from) - 1);
  return kNames.contains(BaseName(node)) && shapes.TypeOf(from) == shapes.TypeOf(to) &&
         classes > 0 && classes == shapes.FixedSize(to, shapes.DimsOf(to) - 1);
}

bool SlicesRows(const Node& node, const RecordedShapes& shapes) {
  const std::optional<int64_t> dim = BaseName(node) == "slice" ? SettingAt(node, "dim", 0) : -1;
  return dim && *dim >= 0 && *dim < shapes.DimsOf(node.results[0]) - 1;
}

std::optional<HeadPath> FindHead(const Model& model, const Node& loss) {
  const Graph& graph = model.graph;
  const std::vector<bool> is_overwritten = OverwrittenValues(graph);
  std::vector<const Node*> makers(graph.values);
  for (int index = graph.units.back().begin; index < graph.units.back().end; ++index) {
    for (const ValueId result : graph.nodes[index].results) makers[result] = &graph.nodes[index];
  }
  HeadPath path;
  for (ValueId value = loss.arguments[0].value; path.linear == nullptr;) {
    const Node* node = value >= 0 ? makers[value] : nullptr;
    if (node == nullptr || is_overwritten[value] || !node->records_gradient ||
        node->arguments.empty() || node->arguments[0].kind != Argument::kValue)
      return std::nullopt;
    const int64_t dims = model.recorded_shapes.DimsOf(value);
    path.values.insert(std::exchange(value, node->arguments[0].value));
    if (node->op.schema().name() == "aten::linear") {
      path.linear = node;
    } else if (const std::optional<double> factor = FactorOf(*node)) {
      path.scale *= *factor;
    } else if (node->op.schema().name() == "aten::tanh" && !path.cap) {
      path.cap = std::exchange(path.scale, 1);
    } else if (SlicesRows(*node, model.recorded_shapes)) {
      path.slices.push_back(node);
    } else if (!KeepsLogits(*node, model.recorded_shapes) ||
               (!path.slices.empty() && BaseName(*node) != "to" &&
                BaseName(*node) != "contiguous") ||
               dims < 2) {
      return std::nullopt;
    }
  }
  const auto is_written = [&](ValueId value) { return is_overwritten[value]; };
  if (std::ranges::any_of(ValuesOf(*path.linear), is_written)) return std::nullopt;
  return path;
}

// Whether anything but the loss needs the logits, as a penalty on their size does.
bool HasOtherUse(const Graph& graph, const HeadPath& path, const Node& loss) {
  const auto is_on_path = [&](ValueId value) { return path.values.contains(value); };
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return &node != &loss && !node.op.Is(OperatorTraits::Kind::kAssertion) &&
           std::ranges::none_of(node.results, is_on_path) &&
           std::ranges::any_of(ValuesOf(node), is_on_path);
  });
}

}  // namespace

std::optional<int> FindClassLoss(const Model& model) {
  const Graph& graph = model.graph;
  const auto compares = [](const Node& node) {
    return node.op.Is(OperatorTraits::Kind::kClassLoss) ||
           node.op.schema().name() == "lockstep::head_loss";
  };
  if (std::ranges::count_if(graph.nodes, compares) != 1) return std::nullopt;
  const auto node = std::ranges::find_if(graph.nodes, compares);
  const auto index = static_cast<int>(node - graph.nodes.begin());
  const bool takes_probabilities = node->op.Is(OperatorTraits::Kind::kClassLoss) &&
                                   model.recorded_shapes.IsFloating(node->arguments[1].value);
  return takes_probabilities || index < graph.units.back().begin ? std::nullopt
                                                                 : std::optional(index);
}

void JoinHeadAndLoss(Model& model, int64_t least_classes) {
  Graph& graph = model.graph;
  const std::optional<int> found = FindClassLoss(model);
  if (!found || graph.differentiates) return;
  const Node& loss = graph.nodes[*found];
  if (loss.op.schema().name() != "lockstep::cross_entropy_loss") return;
  const std::optional<HeadPath> path = FindHead(model, loss);
  if (!path || HasOtherUse(graph, *path, loss)) return;
  const Node linear = *path->linear;
  const auto weight = std::ranges::find(graph.state, linear.arguments[1].value, &State::value);
  if (weight == graph.state.end() || weight->shape.size() != 2 || weight->shape[0] < least_classes)
    return;

  std::vector<Node> slices;
  for (const Node* slice : path->slices) slices.insert(slices.begin(), *slice);
  // Only Lockstep's own loss of the next token is known to take its targets from `labels` so.
  const bool is_next_token = model.is_imported() ? model.predicts_next_token()
                                                 : graph.FindOutput(kPredictionOutput) == nullptr;
  const auto is_on_path = [&](ValueId value) { return path->values.contains(value); };
  GraphEditor(graph).Rewrite([&](int index, Node node, GraphEditor& editor) {
    if (index != *found) {
      if (std::ranges::none_of(ValuesOf(node), is_on_path)) editor.Append(std::move(node));
      return;
    }
    Argument input = linear.arguments[0];
    for (Node& slice : slices) {
      const ValueId rows = graph.NewValue();
      model.recorded_shapes.CopyWithWidth(slice.results[0], rows, weight->shape[1]);
      slice.arguments[0] = std::exchange(input, Argument::Of(rows));
      slice.results = {rows};
      editor.Append(slice);
    }
    editor.For(linear).Append(
        "lockstep::head_loss",
        {input, linear.arguments[1], linear.arguments[2], node.arguments[1],
         ArgumentNamed(node, "ignore_index"),
         is_next_token ? Argument{.kind = Argument::kNextTokens} : Argument::Constant(-1),
         Argument::Constant(path->scale), Argument::Constant(path->cap)},
        node.results);
  });
  std::erase_if(graph.outputs, [&](const NamedOutput& output) { return is_on_path(output.value); });
  RemoveDeadNodes(graph);
}

void AddClassTally(Model& model) {
  Graph& graph = model.graph;
  const std::optional<int> found = FindClassLoss(model);
  if (!found) return;
  const Node loss = graph.nodes[*found];
  const bool is_head = loss.op.Is(OperatorTraits::Kind::kHead);
  const Argument& targets = loss.arguments[is_head ? 3 : 1];
  const std::vector<bool> is_overwritten = OverwrittenValues(graph);
  const bool is_one_prediction = model.recorded_shapes.DimsOf(targets.value) == 0;
  if (is_overwritten[loss.arguments[0].value] || is_one_prediction) return;

  NodeAttributes attributes = NodeAttributes::Of(loss);
  attributes.records_gradient = false;
  attributes.is_eval_only = true;
  GraphEditor editor(graph, attributes);
  const Argument best = is_head ? editor.Call("lockstep::head_best_classes", loss.arguments)
                                : editor.Call("lockstep::best_classes",
                                              {loss.arguments[0], targets, Argument::Constant(0)});
  RecordStatistics(targets.value, best.value, model);
  graph.tally =
      editor
          .Call("lockstep::class_tally",
                {best, targets, ArgumentNamed(loss, is_head ? "ignored" : "ignore_index")})
          .value;
  if (model.is_imported()) model.recorded_shapes.Record(*graph.tally, {at::kLong, {{2}}});
}

void RecordStatistics(ValueId targets, ValueId value, Model& model) {
  const RecordedShapes::Shape* shape = model.recorded_shapes.Find(targets);
  if (shape == nullptr) return;
  RecordedShapes::Dim predictions = {1};
  for (const RecordedShapes::Dim& dim : shape->dims) {
    predictions.example *= dim.example;
    predictions.symbols.insert(predictions.symbols.end(), dim.symbols.begin(), dim.symbols.end());
  }
  model.recorded_shapes.Record(value, {at::kFloat, {{1}, {2}, predictions}});
}

}  // namespace lockstep
