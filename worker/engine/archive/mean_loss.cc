#include "worker/engine/archive/mean_loss.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <set>

#include "worker/engine/archive/emitter.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

using Names = std::set<std::string_view>;

// With one value among their arguments, these are linear in it.
const Names kLinear = {"aten::alias",   "aten::clone", "aten::contiguous",
                       "aten::div",     "aten::mul",   "aten::reshape",
                       "aten::squeeze", "aten::to",    "aten::view"};
const Names kOverTargets = {"aten::cross_entropy_loss", "aten::nll_loss", "aten::nll_loss2d",
                            "aten::nll_loss_nd"};
const Names kOverElements = {"aten::binary_cross_entropy",
                             "aten::binary_cross_entropy_with_logits",
                             "aten::huber_loss",
                             "aten::l1_loss",
                             "aten::mse_loss",
                             "aten::smooth_l1_loss"};

// The node of whose result the loss is a fixed multiple, and which nothing else reads; or null.
Node* FindReduction(Graph& graph) {
  ValueId wanted = graph.loss;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const std::vector<ValueId> reads = ValuesOf(*node);
    if (std::ranges::count(reads, wanted) > 0 && wanted != graph.loss) return nullptr;
    if (node->results != std::vector{wanted}) continue;
    if (!kLinear.contains(node->op.schema().name())) return &*node;
    if (reads.size() != 1 || node->arguments[0].kind != Argument::kValue) return nullptr;
    wanted = reads[0];
  }
  return nullptr;
}

ValueId AddCount(Emitter e) {
  const Argument counted = e.Call("aten::ne.Scalar", {e["target"], e["ignore_index"]});
  if (e["weight"].kind != Argument::kValue) return e.Call("aten::sum", {counted}).value;
  const Argument classes = e.Call("aten::masked_select", {e["target"], counted});
  return e
      .Call("aten::sum",
            {e.Call("aten::index_select", {e["weight"], Argument::Constant(0), classes})})
      .value;
}

}  // namespace

bool SplitMeanLoss(Graph& graph, const RecordedShapes& shapes) {
  Node* node = FindReduction(graph);
  const Argument* reduction = node == nullptr ? nullptr : FindArgument(*node, "reduction");
  if (reduction == nullptr || reduction->constant != int64_t{at::Reduction::Mean}) return false;
  const std::string& name = node->op.schema().name();
  if (!kOverTargets.contains(name)) return kOverElements.contains(name);
  // Class probabilities give a mean over rows.
  if (shapes.IsFloating(FindArgument(*node, "target")->value)) return true;

  const auto index = node - graph.nodes.data();
  const auto size = std::ssize(graph.nodes);
  const ValueId count = AddCount({graph, *node});
  if (!DataOnlySlice(graph, count)) {
    graph.nodes.erase(graph.nodes.begin() + size, graph.nodes.end());
    return false;
  }
  graph.count = count;
  *FindArgument(graph.nodes[index], "reduction") = Argument::Constant(int64_t{at::Reduction::Sum});
  return true;
}

}  // namespace lockstep
