#include "worker/engine/archive/layouts.h"

#include <ATen/ops/empty_permuted.h>
#include <torch/library.h>

#include <map>
#include <set>

#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

// The views that are a reshape where they can be one.
const std::map<std::string_view, std::string_view> kReshapes = {
    {"aten::_unsafe_view", "aten::reshape"},
    {"aten::view", "aten::reshape"},
    {"aten::view_as", "aten::reshape_as"}};

bool ReadsStrides(const Node& node) {
  const std::string& name = node.op.schema().name();
  return kReshapes.contains(name) || name == "aten::view_as_complex" ||
         name.starts_with("aten::as_strided");
}

at::Tensor InOrder(const at::Tensor& self, at::IntArrayRef order) {
  if (self.permute(order).is_contiguous()) return self;
  return at::empty_permuted(self.sizes(), order, self.options()).copy_(self);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("in_order(Tensor(a) self, int[] order) -> Tensor(a)", InOrder);
}

void SettleLayouts(Graph& graph, RecordedShapes& shapes) {
  const Aliases aliases(graph);
  std::set<ValueId> bases;
  for (Node& node : graph.nodes) {
    if (!ReadsStrides(node)) continue;
    const ValueId viewed = node.arguments[0].value;
    const auto reshape = kReshapes.find(node.op.schema().name());
    if (reshape != kReshapes.end() && node.op.schema().overload_name().empty() &&
        aliases.Writers(viewed).empty()) {
      node.op = MakeNode(reshape->second, node.arguments).value().op;
    } else {
      bases.insert(aliases.Root(viewed));
    }
  }
  for (Node& node : std::exchange(graph.nodes, {})) {
    std::vector<Node> orderings;
    for (ValueId& result : node.results) {
      if (!bases.contains(result) || shapes.DimsOf(result) < 2) continue;
      const ValueId base = std::exchange(result, graph.NewValue());
      shapes.Copy(base, result);
      Node& ordering = orderings.emplace_back(node);
      ordering.arguments = {Argument::Of(result), Argument::Constant(shapes.OrderOf(base))};
      ordering.op = MakeNode("lockstep::in_order", ordering.arguments).value().op;
      ordering.results = {base};
    }
    graph.nodes.push_back(std::move(node));
    std::ranges::move(orderings, std::back_inserter(graph.nodes));
  }
}

}  // namespace lockstep
