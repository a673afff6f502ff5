#include "worker/engine/passes/trained_parameters.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

constexpr size_t kMostNamedParameters = 20;

struct GradientPath {
  // For each value, whether the loss has a gradient with respect to it that may differ from 0.
  std::vector<bool> is_reached;
  // The last node at which the gradient ends although the node reads something that is trained.
  const Node* end = nullptr;
};

// Errs only towards saying that the gradient passes.
GradientPath FollowGradient(const Graph& graph, const RecordedShapes& shapes) {
  const Aliases aliases(graph);
  GradientPath path = {std::vector<bool>(graph.values)};
  std::set<ValueId> reached_sets;
  const auto reach = [&](ValueId value) {
    const c10::ScalarType type = shapes.TypeOf(value);
    if (type != c10::ScalarType::Undefined && c10::isIntegralType(type, /*includeBool=*/true))
      return;
    path.is_reached[value] = true;
    reached_sets.insert(aliases.Root(value));
  };
  reach(graph.loss);
  for (const Node& node : graph.nodes | std::views::reverse) {
    const std::vector<ValueId> reads = ValuesOf(node);
    if (reads.empty()) continue;
    const bool writes_reached =
        node.op.schema().is_mutable() && reached_sets.contains(aliases.Root(reads[0]));
    if (!writes_reached &&
        std::ranges::none_of(node.results, [&](ValueId id) { return path.is_reached[id]; }))
      continue;
    if (KeepsHistoryUnrecorded(node)) {
      reach(reads[0]);
    } else if (node.records_gradient && !node.op.traits().stops_gradient) {
      std::ranges::for_each(reads, reach);
    } else if (path.end == nullptr && !DataOnlySlice(graph, reads[0])) {
      path.end = &node;
    }
  }
  return path;
}

}  // namespace

absl::Status CheckTrainedParameters(Model& model) {
  const GradientPath path = FollowGradient(model.graph, model.recorded_shapes);
  std::vector<std::string> missed;
  bool trains_any = false;
  for (State& state : model.graph.state) {
    if (state.role != State::kParameter || !state.requires_grad) continue;
    trains_any = trains_any || path.is_reached[state.value];
    if (path.is_reached[state.value]) continue;
    missed.push_back(state.name);
    // No user could have frozen such a parameter, as of an image tower, before the export.
    if (model.transformers_class) state.requires_grad = false;
  }
  if (!trains_any && missed.empty())
    return BadInput("none of its parameters requires a gradient, so nothing would train");
  if (!trains_any) {
    return BadInput(
        "the gradient of its loss reaches no parameter, so nothing would train",
        path.end == nullptr ? "" : ": it ends at " + Describe(*path.end),
        path.end != nullptr && !path.end->records_gradient ? ", which runs under no_grad" : "",
        "; if the model has a custom autograd.Function or a reentrant checkpoint, export it with "
        "lockstep.export");
  }
  if (missed.empty()) return absl::OkStatus();
  const size_t count = missed.size();
  missed.resize(std::min(count, kMostNamedParameters));
  model.warnings.push_back(absl::StrCat(
      model.field(), ": the loss gives no gradient to ", absl::StrJoin(missed, ", "),
      count > missed.size() ? absl::StrCat(" and ", count - missed.size(), " more") : "",
      model.transformers_class
          ? ", so they keep their values"
          : "; if that is intended, set requires_grad to False before the export"));
  return absl::OkStatus();
}

}  // namespace lockstep
