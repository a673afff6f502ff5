// A rule says how an operator runs on the slices of one axis: which sharding its arguments need,
// and which its results then have. The table of traits names each operator's rule.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/graph/editor.h"

namespace lockstep {

using RuleKey = OperatorTraits::Partition;

// What a rule may know: a node, and how its arguments are sharded along one axis.
struct RuleContext {
  // Returns null for a value that is whole along the axis, and for an argument that is no value.
  const Cut* CutOf(ValueId value) const { return cuts.contains(value) ? &cuts.at(value) : nullptr; }
  bool HasShape(ValueId value) const { return value >= 0 && shapes[value].isTensor(); }
  at::IntArrayRef Shape(ValueId value) const { return shapes.at(value).toTensor().sizes(); }
  int64_t Dims(ValueId value) const { return std::ssize(Shape(value)); }
  // Returns the value of the node's argument at this position, or -1 if it is no value.
  ValueId operator[](size_t argument) const { return node.arguments.at(argument).value; }
  ValueId result() const { return node.results.at(0); }
  // Returns the rule that the table of traits names for the node.
  RuleKey key() const { return node.op.traits().partition; }

  const Node& node;
  CutAxis axis;
  // The shapes of the whole values, before any sharding.
  const Values& shapes;
  // The sharding of each argument that has one along the axis.
  std::map<ValueId, Cut> cuts;
  // The one node that reads the first result, or null if there is not exactly one.
  const Node* only_reader;
};

struct Rule {
  // The sharding that these arguments must have. All others must be whole.
  std::map<ValueId, Cut> needs;
  // The sharding of the results. Without one, each slice gives a term, and an all-reduce adds them.
  std::optional<Cut> result = {};
  // Adapts the copy of the node that runs on one slice, for example in the sizes that it names.
  std::function<void(Node&, int slice)> patch = {};
  // If set, the terms are means over the slices of this sharding, and are weighted by their
  // lengths.
  std::optional<Cut> averaged = {};
  // The move that gives the first argument its halos.
  std::optional<Move> halo = {};
  // Whether the node needs whole rows of tokens, and so runs on slices of its heads instead; see
  // head_exchange.h.
  bool runs_by_heads = false;
};

// Holds nothing if the operator has no rule for this sharding, so that its arguments must be
// all-gathered. Holds InvalidArgument if the job's cut cannot work.
using MaybeRule = absl::StatusOr<std::optional<Rule>>;

// Finds the rule of a node that has at least one sharded argument.
MaybeRule FindRule(const RuleContext& context);

// The rule of an operator that works element by element, and whose result has `dims` dims.
std::optional<Rule> Pointwise(const RuleContext& context, int64_t dims);

// FindRule asks this for a cut of tokens, whose rules may rely on no size of the example.
MaybeRule TokenRule(const RuleContext& context);

// For any other cut, FindRule asks these three in turn. Each returns nothing for the operators of
// the others. Covers linear maps, embeddings and attention.
MaybeRule ProductRule(const RuleContext& context);
// Covers convolution, pooling, padding and the moments of batch norm.
MaybeRule WindowRule(const RuleContext& context);
// Covers views, and operators that work along some dims.
MaybeRule ShapeRule(const RuleContext& context);

}  // namespace lockstep
