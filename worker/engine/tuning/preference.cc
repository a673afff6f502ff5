#include "worker/engine/tuning/preference.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/passes/class_loss.h"
#include "worker/engine/passes/dead_nodes.h"

namespace lockstep {
namespace {

const Node* MakerOf(const Graph& graph, ValueId value) {
  const auto node = std::ranges::find(graph.nodes, std::vector{value}, &Node::results);
  return node == graph.nodes.end() ? nullptr : &*node;
}

// Whether the scores that `loss` reads list the tokens of one row after those of another.
bool HasRowsOutermost(const Model& model, const Node& loss) {
  if (!model.is_imported() || model.predicts_next_token()) return true;
  const RecordedShapes& shapes = model.recorded_shapes;
  ValueId scores = loss.arguments[0].value;
  while (shapes.DimsOf(scores) == 2) {
    const Node* view = MakerOf(model.graph, scores);
    if (view == nullptr || view->op.traits().partition != OperatorTraits::Partition::kView)
      return false;
    scores = view->arguments[0].value;
  }
  const std::vector<std::string>& rows = shapes.Find(model.graph.inputs[0].value)->dims[0].symbols;
  return shapes.DimsOf(scores) == 3 && !rows.empty() &&
         shapes.Find(scores)->dims[0].symbols == rows;
}

absl::Status CheckFitsPairs(const Model& model, const Node* loss) {
  const Graph& graph = model.graph;
  if (loss != nullptr && loss->results != std::vector{graph.loss}) {
    return BadInput(
        "the model's loss has more than the cross-entropy, and the rest would be ",
        "dropped; turn that off, for example by `config: {output_router_logits: false}`");
  }
  if (loss == nullptr || !loss->op.schema().name().starts_with("lockstep::") ||
      (model.transformers_class && !model.predicts_next_token()) ||
      !HasRowsOutermost(model, *loss)) {
    return BadInput("it needs a causal language model with a dynamic batch size, whose loss is ",
                    "one plain cross-entropy of logits with the shape [rows, length, vocabulary]");
  }
  const std::vector<bool> is_overwritten = OverwrittenValues(graph);
  for (const State& state : graph.state) {
    if (state.role == State::kWritten || is_overwritten[state.value])
      return BadInput("the model writes to ", state.name, ", so its reference would change");
  }
  for (const Input& input : graph.inputs) {
    if (is_overwritten[input.value])
      return BadInput("the model writes to its input ", input.name, "; write to a clone");
  }
  return absl::OkStatus();
}

// Makes the cross-entropy's node give class statistics, and returns the arguments that a loss of
// those needs: the statistics, the targets and the ignored class.
std::vector<Argument> TakeStatistics(Node& loss, Model& model) {
  const bool is_head = loss.op.Is(OperatorTraits::Kind::kHead);
  const std::vector<Argument> old = loss.arguments;
  const Argument& targets = old[is_head ? 3 : 1];
  if (is_head) {
    ReplaceCall(loss, "lockstep::head_statistics", old);
  } else {
    ReplaceCall(loss, "lockstep::class_statistics", {old[0], targets, Argument::Constant(0)});
  }
  loss.results = {model.graph.NewValue()};
  RecordStatistics(targets.value, loss.results[0], model);
  return {Argument::Of(loss.results[0]), targets, old[4]};
}

// Writes the nodes of the reference, given those of the model in their order.
class Reference {
 public:
  explicit Reference(Model& model) : model_(model) {
    Graph& graph = model.graph;
    std::set<int> left_out;
    if (model.adapter && model.adapter->is_fresh) {
      for (const Adapter::Layer& layer : model.adapter->layers) left_out.insert({layer.a, layer.b});
      skips_adapter_ = true;
    }
    for (int index = 0, end = static_cast<int>(graph.state.size()); index < end; ++index) {
      State copy = graph.state[index];
      if (copy.role != State::kParameter || !copy.requires_grad || left_out.contains(index))
        continue;
      const ValueId original = copy.value;
      copy.name += "@reference";
      copy.aliases.clear();
      copy.requires_grad = copy.is_saved = false;
      // Values that no input holds are drawn from the seed, which a fork may change.
      copy.is_checkpointed = !model.extents.contains(index) || model.extents.at(index).empty();
      copy.copy_of = index;
      values_[original] = GraphEditor(graph).AddState(std::move(copy));
      model.initial.push_back(InitialValue(model.initial[index]));
    }
  }

  ValueId Of(ValueId value) const { return values_.contains(value) ? values_.at(value) : value; }

  // Even a node that would compute the same is repeated, since later nodes may write to its result.
  void Follow(Node node) {
    if (node.op.Is(OperatorTraits::Kind::kAssertion)) return;
    if (skips_adapter_ && node.module.ends_with(kAdapterModule)) {
      // The adapter's last node adds zeros to its first argument.
      values_[node.results[0]] = Of(node.arguments[0].value);
      return;
    }
    ReplaceReads(node, std::bind_front(&Reference::Of, this));
    for (ValueId& result : node.results) {
      const ValueId own = values_[result] = model_.graph.NewValue();
      if (model_.recorded_shapes.Find(result) != nullptr) model_.recorded_shapes.Copy(result, own);
      result = own;
    }
    node.records_gradient = false;
    node.module = "reference." + node.module;
    nodes_.push_back(std::move(node));
  }

  std::vector<Node> TakeNodes() { return std::exchange(nodes_, {}); }

 private:
  Model& model_;
  bool skips_adapter_ = false;
  std::map<ValueId, ValueId> values_;
  std::vector<Node> nodes_;
};

Node InEvalMode(Node node) {
  for (Argument& argument : node.arguments) {
    if (argument.kind == Argument::kTraining) argument = Argument::Constant(false);
  }
  return node;
}

}  // namespace

absl::Status UsePreferenceLoss(double beta, bool has_tally, Model& model) {
  Graph& graph = model.graph;
  const std::optional<int> found = FindClassLoss(model);
  RETURN_IF_ERROR(CheckFitsPairs(model, found ? &graph.nodes[*found] : nullptr));
  Node& cross_entropy = graph.nodes[found.value()];
  NodeAttributes attributes = NodeAttributes::Of(cross_entropy);
  std::vector<Argument> arguments = TakeStatistics(cross_entropy, model);
  const ValueId loss = std::exchange(graph.loss, arguments[0].value);
  graph.count.reset();
  graph.outputs.clear();
  RemoveDeadNodes(graph);

  std::set<int> ends;
  for (const Unit& unit : graph.units) ends.insert(unit.end);
  Reference reference(model);
  GraphEditor(graph).Rewrite([&](int index, Node node, GraphEditor& editor) {
    reference.Follow(InEvalMode(node));
    if (!node.module.ends_with(kAdapterModule)) node = InEvalMode(std::move(node));
    editor.Append(std::move(node));
    if (!ends.contains(index + 1)) return;
    for (Node& own : reference.TakeNodes()) editor.Append(std::move(own));
  });

  arguments.insert(arguments.begin() + 1, Argument::Of(reference.Of(graph.loss)));
  arguments.push_back({.kind = Argument::kRows});
  std::vector<Argument> with_beta = arguments;
  with_beta.push_back(Argument::Constant(beta));
  graph.loss = loss;
  attributes.module = "loss";
  GraphEditor(graph, attributes).Append("lockstep::preference_loss", with_beta, {loss});
  if (!has_tally) return absl::OkStatus();
  attributes.records_gradient = false;
  attributes.is_eval_only = true;
  graph.tally = GraphEditor(graph, attributes).Call("lockstep::preference_tally", arguments).value;
  if (model.is_imported()) model.recorded_shapes.Record(*graph.tally, {at::kLong, {{2}}});
  return absl::OkStatus();
}

}  // namespace lockstep
