// How an operator runs on the slices of one axis.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// A node, as one axis sees it. Shapes are those of the uncut graph.
struct Site {
  // Null for a whole value, and for an argument that is no value.
  const Cut* CutOf(ValueId value) const { return cuts.contains(value) ? &cuts.at(value) : nullptr; }
  bool HasShape(ValueId value) const { return value >= 0 && shapes[value].isTensor(); }
  at::IntArrayRef Shape(ValueId value) const { return shapes.at(value).toTensor().sizes(); }
  int64_t Dims(ValueId value) const { return std::ssize(Shape(value)); }
  ValueId operator[](size_t argument) const { return node.arguments.at(argument).value; }
  ValueId result() const { return node.results.at(0); }

  const Node& node;
  CutAxis axis;
  const Values& shapes;
  std::map<ValueId, Cut> cuts;  // Of the values that it reads.
  const Node* only_reader;      // Of its first result, or null.
};

struct Rule {
  // The cuts that its arguments must have. The others must be whole.
  std::map<ValueId, Cut> needs;
  // The cut of its results. Without one, each slice gives a term of a sum.
  std::optional<Cut> result = {};
  // Makes the node fit for a slice.
  std::function<void(Node&, int slice)> patch = {};
  // If the terms are means over the slices of this cut, they are weighted by their lengths.
  std::optional<Cut> averaged = {};
  // How the first argument gets its halos.
  std::optional<Move> halo = {};
};

// Nothing if the operator has no rule for these cuts, so that its arguments must be gathered.
// InvalidArgument if the cut cannot work.
using MaybeRule = absl::StatusOr<std::optional<Rule>>;

// The site has at least one cut.
MaybeRule FindRule(const Site& site);

// FindRule's three parts.
MaybeRule ShapeRule(const Site& site);    // Views, and operators that work along some dims.
MaybeRule ProductRule(const Site& site);  // Linear maps, embeddings and attention.
MaybeRule WindowRule(const Site& site);   // Convolution, pooling, padding and moments.

// Replaces an item of an argument that is a list of sizes.
void SetItem(Argument& list, size_t index, int64_t value);

// The node with another operator, and these arguments.
void Recast(Node& node, std::string_view op, std::vector<Argument> arguments);

}  // namespace lockstep
