#include "worker/engine/graph/graph.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

void Collect(const Argument& argument, std::vector<ValueId>& values) {
  if (argument.kind == Argument::kValue) values.push_back(argument.value);
  for (const Argument& item : argument.items) Collect(item, values);
}

}  // namespace

std::string_view BaseName(const Node& node) {
  const std::string_view name = node.op.schema().name();
  return absl::StripSuffix(name.substr(name.find("::") + 2), "_");
}

bool CouplesTiles(const Node& node) { return node.op.schema().name() == "lockstep::gather_tiles"; }

bool CouplesTiles(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return CouplesTiles(node); });
}

std::vector<ValueId> ValuesOf(const Argument& argument) {
  std::vector<ValueId> values;
  Collect(argument, values);
  return values;
}

std::vector<ValueId> ValuesOf(const Node& node) {
  std::vector<ValueId> values;
  for (const Argument& argument : node.arguments) Collect(argument, values);
  return values;
}

std::string Describe(const Node& node) {
  return absl::StrCat(c10::toString(node.op.operator_name()), node.module.empty() ? "" : " in ",
                      node.module, node.source.empty() ? "" : " (" + node.source + ")");
}

}  // namespace lockstep
