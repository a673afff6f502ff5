#include "worker/engine/passes/layouts.h"

#include <set>

#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

void SettleLayouts(Graph& graph, RecordedShapes& shapes) {
  const Aliases aliases(graph);
  std::set<ValueId> bases;
  for (Node& node : graph.nodes) {
    const OperatorTraits& traits = node.op.traits();
    if (traits.strides == OperatorTraits::Strides::kAny) continue;
    const ValueId viewed = node.arguments[0].value;
    if (!traits.copying_form.empty() && node.op.schema().overload_name().empty() &&
        aliases.Writers(viewed).empty()) {
      ReplaceCall(node, traits.copying_form, node.arguments);
    } else {
      bases.insert(aliases.Root(viewed));
    }
  }
  GraphEditor(graph).Rewrite([&](int /*index*/, Node node, GraphEditor& editor) {
    // The node gets a new result in place of each base, from which the base is then laid out.
    std::vector<std::pair<ValueId, ValueId>> replaced;
    for (ValueId& result : node.results) {
      if (!bases.contains(result) || shapes.DimsOf(result) < 2) continue;
      const ValueId base = std::exchange(result, graph.NewValue());
      shapes.Copy(base, result);
      replaced.emplace_back(base, result);
    }
    editor.Append(std::move(node));
    for (const auto& [base, unordered] : replaced) {
      editor.Append("lockstep::in_order",
                    {Argument::Of(unordered), Argument::Constant(shapes.OrderOf(base))}, {base});
    }
  });
}

}  // namespace lockstep
