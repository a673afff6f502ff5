#include "worker/engine/ops/node.h"

#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace lockstep {
namespace {

void Collect(const Argument& argument, std::vector<ValueId>& values) {
  if (argument.kind == Argument::kValue) values.push_back(argument.value);
  for (const Argument& item : argument.items) Collect(item, values);
}

}  // namespace

absl::StatusOr<Node> MakeNode(std::string_view name, std::vector<Argument> positional,
                              NamedArguments named) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, absl::MaxSplits('.', 1));
  const std::optional<c10::OperatorHandle> op =
      c10::Dispatcher::singleton().findSchema({parts.first, parts.second});
  if (!op) return BadInput("LibTorch has no operator ", name);
  Node node = {.op = *op, .arguments = std::move(positional)};
  const std::vector<c10::Argument>& declared = op->schema().arguments();
  if (node.arguments.size() > declared.size()) return BadInput(name, " has too many arguments");
  for (const c10::Argument& wanted : std::span(declared).subspan(node.arguments.size())) {
    if (auto given = named.extract(wanted.name())) {
      node.arguments.push_back(std::move(given.mapped()));
    } else if (const std::optional<c10::IValue>& usual = wanted.default_value()) {
      node.arguments.push_back(Argument::Constant(*usual));
    } else {
      return BadInput(name, " lacks its argument ", wanted.name());
    }
  }
  if (!named.empty()) return BadInput(name, " has no argument ", named.begin()->first);
  return node;
}

const Argument* FindArgument(const Node& node, std::string_view name) {
  const std::optional<int> index = node.op.schema().argumentIndexWithName(name);
  return index ? &node.arguments[*index] : nullptr;
}

Argument* FindArgument(Node& node, std::string_view name) {
  return const_cast<Argument*>(FindArgument(std::as_const(node), name));
}

const Argument& ArgumentNamed(const Node& node, std::string_view name) {
  const Argument* argument = FindArgument(node, name);
  TORCH_CHECK(argument != nullptr, Describe(node), " has no argument ", name);
  return *argument;
}

std::optional<std::vector<int64_t>> ConstantInts(const Argument* argument) {
  if (argument == nullptr) return std::nullopt;
  if (argument->constant.isInt()) return std::vector{argument->constant.toInt()};
  if (argument->kind == Argument::kConstant && argument->constant.isIntList())
    return argument->constant.toIntVector();
  if (argument->kind != Argument::kList) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const Argument& item : argument->items) {
    if (!item.constant.isInt()) return std::nullopt;
    numbers.push_back(item.constant.toInt());
  }
  return numbers;
}

std::optional<int64_t> SettingAt(const Node& node, std::string_view name, int64_t spatial_dim) {
  const std::optional<std::vector<int64_t>> list = ConstantInts(FindArgument(node, name));
  if (!list || list->empty()) return std::nullopt;
  return list->at(list->size() == 1 ? 0 : spatial_dim);
}

WeightDims WeightDimsOf(const Node& node) {
  const OperatorTraits::Weight weight = node.op.traits().weight.value();
  return {weight.output_dim, 1 - weight.output_dim};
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

std::string_view BaseName(const Node& node) {
  const std::string_view name = node.op.schema().name();
  return absl::StripSuffix(name.substr(name.find("::") + 2), "_");
}

bool DrawsInTraining(const Node& node) {
  const OperatorTraits& traits = node.op.traits();
  const auto is_zero = [&](std::string_view name) {
    const Argument* argument = FindArgument(node, name);
    return argument != nullptr && argument->kind == Argument::kConstant &&
           argument->constant.toScalar().toDouble() == 0;
  };
  return traits.is_random && !is_zero(traits.dropout_argument) && !is_zero("train");
}

std::string Describe(const Node& node) {
  return absl::StrCat(c10::toString(node.op.operator_name()), node.module.empty() ? "" : " in ",
                      node.module, node.source.empty() ? "" : " (" + node.source + ")");
}

}  // namespace lockstep
