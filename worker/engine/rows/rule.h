// A row rule says what an operator does with the rows of a batch. The table of traits names each
// operator's rule. An operator with no rule is taken to relate the rows to one another.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/engine/graph/recorded_shapes.h"
#include "worker/engine/rows/role.h"

namespace lockstep {

using RowRule = OperatorTraits::Rows;

// Returns the node's rule, which is kAsPartition if it has none.
RowRule RowRuleOf(const Node& node);

// Whether the operator takes a number in this argument as a size or a position, and not as a value
// to compute with.
bool TakesAsSize(const Node& node, size_t argument);

// What the archive records of the batch with which it was traced.
struct ExampleBatch {
  const RecordedShapes::Shape& Shape(ValueId value) const;
  int64_t Size(ValueId value, int64_t dim) const { return Shape(value).dims.at(dim).example; }
  // Lists the dims of a value whose sizes depend on the rows.
  std::vector<int64_t> RowDims(ValueId value) const;

  RecordedShapes shapes;
  int64_t rows = 0;
  // Whether the graph was traced for exactly that many rows, so that no size shows where they lie.
  bool is_fixed = false;
  // Maps the symbol of each size that depends on the rows to its RowLayout::selection.
  std::map<std::string, int> symbols = {};
};

// A tensor whose elements a node reads.
struct RowOperand {
  bool has_rows() const { return role.kind == RowRole::kRows; }

  ValueId value = -1;
  size_t argument = 0;
  int64_t dims = 0;
  RowRole role = {};
};

// What a rule may know.
struct RowContext {
  ValueId result() const { return node.results.at(0); }
  int64_t ResultDims() const { return example.shapes.DimsOf(result()); }
  const std::string& NameOf(const RowOperand& operand) const {
    return node.op.schema().arguments()[operand.argument].name();
  }

  const Node& node;
  int index;  // Of the node in its graph.
  const ExampleBatch& example;
  const std::vector<RowRole>& roles;
  // In the order of the arguments. Each is kCommon or kRows.
  std::vector<RowOperand> operands;
  // Whether the node takes a size that depends on the rows.
  bool takes_row_size = false;
};

struct RowEffect {
  enum Kind : uint8_t {
    kRelates,   // The result of one row depends on other rows, or on the row's position.
    kUnknown,   // The operator has no rule.
    kIgnores,   // The results do not depend on the rows.
    kKeeps,     // Each row of the results depends on the same row of the operands.
    kSums,      // The result is a sum over the rows.
    kAverages,  // The result is a mean over the rows.
  };

  Kind kind = kRelates;
  // Where the rows lie in the results, or how they lay in what was added up.
  RowLayout rows = {};
  // Where the rows lie in the results after the first, if that differs. It may be kNowhere.
  std::optional<int64_t> later_dim = {};
  // Set if the result with the index `positions_result` holds positions.
  std::optional<RowPositions> positions = {};
  size_t positions_result = 0;
  // If the node makes a selection, the tensor whose nonzero elements it picks.
  ValueId mask = -1;
};

RowEffect EffectOnRows(const RowContext& context);

// The rest of this file serves the rules.

// A route says where each dim of each operand goes: to a dim of the result, into a sum, or neither.
using RowRoute = std::function<int64_t(const RowOperand& operand, int64_t dim)>;
// The operator works along the dim in another way than by adding it up.
inline constexpr int64_t kBlockedDim = -1;
// Dims that are multiplied and added up together get the same `label`, which is at least 0.
constexpr int64_t SummedDim(int64_t label) { return -2 - label; }

// Derives the effect from a route. The rows of all operands must go to one place, and nothing else
// may go there unless it is broadcast.
RowEffect FollowRoute(const RowContext& context, const RowRoute& route);

// The route of operands that are broadcast against one another, from their last dims.
RowRoute BroadcastRoute(const RowContext& context);

// EffectOnRows asks one of these, by the node's rule.
// Covers views, joins and new tensors.
RowEffect EffectOfShaping(const RowContext& context, RowRule rule);
// Covers operators that work along some dims.
RowEffect EffectAlongDims(const RowContext& context, RowRule rule);
// Covers matrix products, attention, and layers with weights.
RowEffect EffectOfProduct(const RowContext& context, RowRule rule);
// Covers indexing, and selection by a mask.
RowEffect EffectOfIndexing(const RowContext& context, RowRule rule);

}  // namespace lockstep
