#include "worker/engine/graph/portability.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "worker/engine/portable/coverage.h"

namespace lockstep {
namespace {

// A 2-D convolution must cut its input into patches, as a ViT's does. On overlapping windows,
// oneDNN is much faster than our product.
bool IsPortableConvolution(const Node& convolution, const RecordedShapes& shapes) {
  const ValueId weight = convolution.arguments[1].value;
  const auto size = [&](size_t dim) { return shapes.FixedSize(weight, dim); };
  const std::optional<int64_t> groups = SettingAt(convolution, "groups", 0);
  if (shapes.DimsOf(weight) == 3) return groups == size(0) && size(1) == 1;
  return shapes.DimsOf(weight) == 4 && groups == 1 &&
         SettingAt(convolution, "stride", 0) == size(2) &&
         SettingAt(convolution, "stride", 1) == size(3);
}

auto ConstantsOf(const Node& node) {
  return [&node](size_t index) {
    const Argument& argument = node.arguments[index];
    return argument.kind == Argument::kConstant ? &argument.constant : nullptr;
  };
}

bool IsPortableNode(const Node& node, const RecordedShapes& shapes) {
  std::vector<ValueId> values = ValuesOf(node);
  values.insert(values.end(), node.results.begin(), node.results.end());
  const auto is_complex = [&](ValueId id) { return c10::isComplexType(shapes.TypeOf(id)); };
  if (std::ranges::any_of(values, is_complex)) return false;
  // Every operator is exact on integers. In a built-in model, no result has a record to show that.
  const auto is_floating = [&](ValueId id) { return shapes.IsFloating(id); };
  const auto has_record = [&](ValueId id) { return shapes.Find(id) != nullptr; };
  if (std::ranges::none_of(values, is_floating) && std::ranges::all_of(node.results, has_record))
    return true;
  if (node.op.Is(OperatorTraits::Kind::kConvolution) && !IsPortableConvolution(node, shapes))
    return false;
  return IsCovered(node.op, ConstantsOf(node));
}

}  // namespace

std::string WhatIsNotPortable(const Graph& graph, const RecordedShapes& recorded) {
  RecordedShapes shapes = recorded;
  for (const State& state : graph.state) {
    RecordedShapes::Shape shape = {state.dtype};
    for (const int64_t size : state.shape) shape.dims.push_back({size});
    shapes.Record(state.value, std::move(shape));
  }
  const auto found = std::ranges::find_if_not(
      graph.nodes, [&](const Node& node) { return IsPortableNode(node, shapes); });
  if (found == graph.nodes.end()) return "";
  const std::string_view argument = UncoveredArgument(found->op, ConstantsOf(*found));
  return argument.empty() ? Describe(*found)
                          : absl::StrCat(Describe(*found), ", with this `", argument, "`,");
}

}  // namespace lockstep
