#include "worker/engine/rows/mean_loss.h"

#include <ATen/core/Reduction.h>

#include <ranges>

#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

// Finds the node whose result, times a constant, is the loss. Returns null if there is none, or if
// anything else computes with that result or with the loss, as a buffer that keeps it does.
Node* FindReduction(Graph& graph) {
  std::vector<int> readers(graph.values);
  for (const Node& node : graph.nodes) {
    const bool only_asserts = node.results.empty() && !node.op.schema().is_mutable();
    for (const ValueId read : ValuesOf(node)) readers[read] += only_asserts ? 0 : 1;
  }
  ValueId wanted = graph.loss;
  for (Node& node : graph.nodes | std::views::reverse) {
    if (node.results != std::vector{wanted}) continue;
    if (readers[wanted] > (wanted == graph.loss ? 0 : 1)) return nullptr;
    if (!node.op.traits().is_linear || node.op.schema().is_mutable()) return &node;
    const std::vector<ValueId> reads = ValuesOf(node);
    if (reads.size() != 1 || node.arguments[0].kind != Argument::kValue) return nullptr;
    wanted = reads[0];
  }
  return nullptr;
}

}  // namespace

ValueId AppendTargetCount(const Node& loss, Graph& graph) {
  GraphEditor editor(graph, NodeAttributes::Of(loss));
  const Argument& target = ArgumentNamed(loss, "target");
  const Argument& weight = ArgumentNamed(loss, "weight");
  Argument terms = editor.Call("aten::ne.Scalar", {target, ArgumentNamed(loss, "ignore_index")});
  if (weight.kind == Argument::kValue) {
    const Argument classes = editor.Call("aten::masked_select", {target, terms});
    terms = editor.Call("aten::index_select", {weight, Argument::Constant(0), classes});
  }
  return editor.Call("aten::sum", {terms}).value;
}

bool SplitMeanLoss(Graph& graph, const RecordedShapes& shapes) {
  Node* node = FindReduction(graph);
  const Argument* reduction = node == nullptr ? nullptr : FindArgument(*node, "reduction");
  if (reduction == nullptr || reduction->constant != int64_t{at::Reduction::Mean}) return false;
  if (!node->op.Is(OperatorTraits::Kind::kClassLoss))
    return node->op.Is(OperatorTraits::Kind::kElementLoss);
  // Class probabilities give a mean over rows.
  if (shapes.IsFloating(FindArgument(*node, "target")->value)) return true;

  const auto index = node - graph.nodes.data();
  const auto size = std::ssize(graph.nodes);
  // The node is copied, as appending moves the graph's nodes.
  const ValueId count = AppendTargetCount(Node(*node), graph);
  if (!DataOnlySlice(graph, count)) {
    GraphEditor(graph).RemoveIf([&](int appended) { return appended >= size; });
    return false;
  }
  graph.count = count;
  *FindArgument(graph.nodes[index], "reduction") = Argument::Constant(int64_t{at::Reduction::Sum});
  return true;
}

}  // namespace lockstep
