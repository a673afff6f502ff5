#include "worker/engine/tuning/frozen.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/files/array.h"
#include "worker/engine/graph/autocast.h"
#include "worker/engine/graph/editor.h"

namespace lockstep {
namespace {

// Returns the 16-bit type in which the files have all of a tensor, if they do.
std::optional<at::ScalarType> NarrowTypeOf(const std::vector<Extent>& extents) {
  const std::string& name = extents[0].stored.dtype;
  const at::ScalarType type = ScalarTypeOf(name).value_or(at::kFloat);
  const auto agrees = [&](const Extent& extent) { return extent.stored.dtype == name; };
  return c10::isReducedFloatingType(type) && std::ranges::all_of(extents, agrees)
             ? std::optional(type)
             : std::nullopt;
}

bool ReadsAsWeight(const Node& node, ValueId value) {
  const std::optional<OperatorTraits::Weight>& use = node.op.traits().weight;
  return use && node.arguments[use->argument].value == value &&
         std::ranges::count(ValuesOf(node), value) == 1;
}

bool IsLinear(const Node& node) { return node.op.schema().name() == "aten::linear"; }
bool IsLookUp(const Node& node) { return node.op.schema().name() == "aten::embedding"; }

// Maps each value that holds a parameter of `types`, or its transpose, to that parameter. It drops
// from `types` the parameters that some node could not read in that type.
std::map<ValueId, ValueId> FollowNarrow(const Graph& graph, std::optional<at::ScalarType> autocast,
                                        std::map<ValueId, at::ScalarType>& types) {
  std::map<ValueId, ValueId> origins;
  for (const auto& [value, type] : types) origins[value] = value;
  for (const Node& node : graph.nodes) {
    for (const ValueId value : ValuesOf(node)) {
      const auto origin = origins.find(value);
      if (origin == origins.end() || !types.contains(origin->second)) continue;
      if (BaseName(node) == "t") {
        origins[node.results.at(0)] = origin->second;
        continue;
      }
      const bool is_stack = node.op.Is(OperatorTraits::Kind::kExperts);
      const bool can_cast = is_stack || IsLinear(node) || IsLookUp(node) ||
                            node.op.Is(OperatorTraits::Kind::kHead) ||
                            (NarrowsArguments(node) && autocast == types[origin->second]);
      if (!can_cast || !(is_stack || ReadsAsWeight(node, value))) types.erase(origin->second);
    }
  }
  std::erase_if(origins, [&](const auto& entry) { return !types.contains(entry.second); });
  return origins;
}

}  // namespace

absl::Status LeaveFrozenWeightsInInputs(std::optional<at::ScalarType> autocast, Model& model) {
  Graph& graph = model.graph;
  const Adapter& adapter = model.adapter.value();
  std::vector<bool> is_in_adapter(graph.state.size());
  for (const auto& [name, index] : adapter.peft_names) is_in_adapter[index] = true;
  std::map<ValueId, at::ScalarType> types;
  for (int index = 0; index < std::ssize(graph.state); ++index) {
    State& state = graph.state[index];
    if (state.role != State::kParameter || is_in_adapter[index]) continue;
    if (state.requires_grad) {
      return BadInput("optimizer.groups unfreezes ", state.name, ", which the adapter's export ",
                      "would lack; list its module under model.lora.also_train instead");
    }
    const auto extents = model.extents.find(index);
    if (extents == model.extents.end() || extents->second.empty() || state.has_unit_rows) continue;
    state.is_checkpointed = false;
    if (const auto type = NarrowTypeOf(extents->second); type && state.shape.size() > 1)
      types[state.value] = *type;
  }

  const std::map<ValueId, ValueId> narrow = FollowNarrow(graph, autocast, types);
  for (State& state : graph.state) {
    if (types.contains(state.value)) state.dtype = types[state.value];
  }
  GraphEditor(graph).Rewrite([&](int /*index*/, Node node, GraphEditor& editor) {
    if (IsLinear(node) && narrow.contains(node.arguments[1].value))
      ReplaceCall(node, "lockstep::narrow_linear", node.arguments);
    if (!IsLookUp(node) || !narrow.contains(node.arguments[0].value)) {
      editor.Append(std::move(node));
      return;
    }
    const ValueId rows = graph.NewValue();
    const ValueId result = std::exchange(node.results.at(0), rows);
    if (model.is_imported()) model.recorded_shapes.Copy(result, rows);
    editor.Append(std::move(node));
    editor.Append("aten::to.dtype", {Argument::Of(rows), Argument::Constant(adapter.dtype)},
                  {result});
  });
  return absl::OkStatus();
}

}  // namespace lockstep
