#include "worker/engine/passes/experts.h"

#include <algorithm>
#include <set>

#include "worker/engine/graph/editor.h"
#include "worker/engine/ops/experts/experts.h"

namespace lockstep {

void MarkStacks(Graph& graph) {
  std::set<ValueId> stacks;
  std::set<ValueId> others;
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      const bool is_stack = node.op.Is(OperatorTraits::Kind::kExperts) && i >= kExpertsUp;
      for (const ValueId value : ValuesOf(node.arguments[i]))
        (is_stack ? stacks : others).insert(value);
    }
  }
  for (State& state : graph.state) {
    state.is_stack = state.role == State::kParameter && state.shape.size() > 1 &&
                     state.elements() > 0 && stacks.contains(state.value) &&
                     !others.contains(state.value);
  }
}

int MostExpertRanks(const Graph& graph) {
  std::set<ValueId> stacks;
  for (const State& state : graph.state) {
    if (state.is_stack) stacks.insert(state.value);
  }
  std::set<int64_t> counts;
  for (const Node& node : graph.nodes) {
    if (!node.op.Is(OperatorTraits::Kind::kExperts)) continue;
    counts.insert(ArgumentNamed(node, "experts").constant.toInt());
    for (size_t i = kExpertsUp; i < kExpertsTensors; ++i) {
      if (node.arguments[i].kind == Argument::kValue && !stacks.contains(node.arguments[i].value))
        return 1;
    }
  }
  return counts.empty() ? 1 : static_cast<int>(*counts.begin());
}

void NoteRoutings(Graph& graph) {
  const auto input = std::ranges::find(graph.inputs, "attention_mask", &Input::name);
  const Argument mask = input == graph.inputs.end() ? Argument() : Argument::Of(input->value);
  GraphEditor(graph).Rewrite([&](int /*index*/, Node node, GraphEditor& editor) {
    if (node.op.Is(OperatorTraits::Kind::kExperts) && node.records_gradient) {
      editor.Append("lockstep::note_routing",
                    {node.arguments[kExpertsChoices], mask,
                     Argument::Constant(int64_t{std::ssize(graph.expert_layers)})},
                    {});
      graph.expert_layers.push_back({node.module, ArgumentNamed(node, "experts").constant.toInt()});
    }
    editor.Append(std::move(node));
  });
}

}  // namespace lockstep
