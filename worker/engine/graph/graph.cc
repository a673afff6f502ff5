#include "worker/engine/graph/graph.h"

#include <algorithm>

namespace lockstep {

const NamedOutput* Graph::FindOutput(std::string_view name) const {
  const auto found = std::ranges::find(outputs, name, &NamedOutput::name);
  return found == outputs.end() ? nullptr : &*found;
}

bool CouplesTiles(const Node& node) {
  return node.op.Is(OperatorTraits::Kind::kGatherTiles) ||
         node.op.Is(OperatorTraits::Kind::kGatherRows);
}

bool CouplesTiles(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return CouplesTiles(node); });
}

bool IsTrainingBatchNorm(const Node& node) {
  if (!node.op.Is(OperatorTraits::Kind::kBatchNorm) || node.rows.dim == RowPlace::kNowhere)
    return false;
  // A batch norm with no running statistics uses the batch's in either mode.
  const Argument* mode = FindArgument(node, "training");
  return mode != nullptr && (mode->kind == Argument::kTraining || mode->constant == true);
}

bool GathersRows(const Graph& graph) {
  return FindNode(graph, OperatorTraits::Kind::kGatherRows) != nullptr;
}

bool NeedsBatchRows(const Graph& graph) {
  const auto lists_batch_rows = [](const Argument& argument) {
    return std::ranges::count(argument.items, Argument::kBatchRows, &Argument::kind) > 0;
  };
  return !graph.totals.empty() || std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return CouplesTiles(node) || node.rows != RowPlace() ||
           std::ranges::any_of(node.arguments, lists_batch_rows);
  });
}

std::vector<ValueId> CountedValues(const Graph& graph) {
  std::vector<ValueId> values = graph.totals;
  if (graph.count) values.push_back(*graph.count);
  return values;
}

const Node* FindNode(const Graph& graph, OperatorTraits::Kind kind) {
  const auto found =
      std::ranges::find_if(graph.nodes, [&](const Node& node) { return node.op.Is(kind); });
  return found == graph.nodes.end() ? nullptr : &*found;
}

bool ReadsDocuments(const Graph& graph) {
  return FindNode(graph, OperatorTraits::Kind::kCausalMask) != nullptr;
}

void FixRandomSites(Graph& graph) {
  const bool is_first_call = graph.random_sites == 0;
  if (is_first_call) graph.random_sites = std::ssize(graph.nodes);
  for (int64_t index = 0; index < std::ssize(graph.nodes); ++index) {
    for (Argument& argument : graph.nodes[index].arguments) {
      if (argument.kind == Argument::kRandomKey && argument.constant.isNone())
        argument.constant = std::vector{is_first_call ? index : graph.random_sites++};
    }
  }
}

int64_t RandomSiteOf(const Graph& graph, int index) {
  for (const Argument& argument : graph.nodes[index].arguments) {
    if (argument.kind == Argument::kRandomKey && !argument.constant.isNone())
      return argument.constant.toIntList()[0];
  }
  return index;
}

}  // namespace lockstep
