#include "worker/engine/rows/numbers.h"

#include <algorithm>
#include <cmath>

#include "worker/engine/ops/dims.h"

namespace lockstep {
namespace {

// sym_size names one dim, and sym_numel takes all.
RowRole RoleOfSize(const Node& node, const ExampleBatch& example, const RowRole& of) {
  const ValueId tensor = node.arguments[0].value;
  const std::set<int64_t> dims = NamedDims(node, example.shapes.DimsOf(tensor));
  RowRole size = {.example = 1};
  for (const int64_t dim : dims) *size.example *= static_cast<double>(example.Size(tensor, dim));
  const bool counts_rows =
      std::ranges::any_of(example.RowDims(tensor), [&](int64_t dim) { return dims.contains(dim); });
  if (!counts_rows) return size;
  if (of.kind == RowRole::kRows) {
    size.kind = RowRole::kSize;
    size.rows = of.rows;
    size.is_proportional = true;
  } else if (of.kind == RowRole::kLocal) {
    size.kind = RowRole::kLocal;
  }
  size.is_whole = of.is_whole;
  return size;
}

// Works out the example's value and the proportion for the functions that sizes commonly go
// through.
void Evaluate(std::string_view function, const RowRole& a, const RowRole& b, int64_t rows,
              RowRole& result) {
  const auto is_factor = [](const RowRole& role) { return role.kind == RowRole::kCommon; };
  const bool has_examples = a.example && b.example;
  if (function == "_operator.pos" || function == "torch.sym_float") {
    result.example = a.example;
    result.is_proportional = a.is_proportional;
  } else if (function == "_operator.mul") {
    if (has_examples) result.example = *a.example * *b.example;
    result.is_proportional =
        (a.is_proportional && is_factor(b)) || (b.is_proportional && is_factor(a));
  } else if (function == "_operator.add" || function == "_operator.sub") {
    if (has_examples)
      result.example = *a.example + (function.ends_with("add") ? *b.example : -*b.example);
    result.is_proportional =
        a.is_proportional && b.is_proportional && a.rows.selection == b.rows.selection;
  } else if (function == "_operator.floordiv" && has_examples && *b.example != 0) {
    result.example = std::floor(*a.example / *b.example);
    const double per_row = *a.example / static_cast<double>(a.rows.is_selected() ? 1 : rows);
    result.is_proportional =
        a.is_proportional && is_factor(b) && std::fmod(per_row, *b.example) == 0;
    // The rows cancel out, as in x.numel() // len(x).
    if (a.is_proportional && b.is_proportional && a.rows.selection == b.rows.selection)
      result.kind = RowRole::kCommon;
  }
}

RowRole RoleOfArithmetic(const Node& node, const ExampleBatch& example,
                         const std::vector<RowRole>& roles) {
  std::vector<RowRole> operands;
  RowRole result;
  for (const Argument& item : node.arguments[1].items) {
    RowRole& operand = operands.emplace_back();
    if (item.kind == Argument::kValue) operand = roles[item.value];
    if (item.constant.isScalar()) operand.example = item.constant.toScalar().toDouble();
    result.kind = std::max(result.kind, operand.kind);
    result.rows.selection = std::max(result.rows.selection, operand.rows.selection);
    result.is_whole = result.is_whole || operand.is_whole;
    result.has_total = result.has_total || operand.has_total;
  }
  operands.resize(2);
  Evaluate(node.arguments[0].constant.toStringRef(), operands[0], operands[1], example.rows,
           result);
  return result;
}

}  // namespace

std::optional<RowRole> RoleOfNumber(const Node& node, const ExampleBatch& example,
                                    const std::vector<RowRole>& roles) {
  if (node.op.Is(OperatorTraits::Kind::kSizeQuery) || BaseName(node) == "sym_numel")
    return RoleOfSize(node, example, roles[node.arguments[0].value]);
  if (node.op.schema().name() == "lockstep::arithmetic")
    return RoleOfArithmetic(node, example, roles);
  return std::nullopt;
}

}  // namespace lockstep
