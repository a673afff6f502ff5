#pragma once

// Attention under a context cut. An all-to-all turns each slice's tokens of all heads into all
// tokens of some heads, and another turns the result back. In between, attention is the ordinary
// operator, so it takes every kind of mask, and causal work is as even as the heads are.

#include "absl/status/statusor.h"
#include "worker/engine/partition/cells.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {

// Writes the exchanges around one node of lockstep::attention. Under a tensor cut too, they happen
// within each tensor slice. The cells in between have the shapes of that slice's heads.
class HeadExchange {
 public:
  // `tensor_rule` is the node's rule along the tensor axis, and `tokens` the cut of its queries.
  // What the references refer to must outlive the result.
  //   InvalidArgument: the slices cannot divide the heads. The message is as for Partition.
  static absl::StatusOr<HeadExchange> Plan(const Node& node, const Values& shapes,
                                           const std::optional<Rule>& tensor_rule,
                                           const Cut& tokens);

  // Whether the value has something for each head but no tokens to exchange, as sinks do.
  bool HasOnlyHeads(ValueId value) const;
  // Moves the cells of an argument from slices of tokens, or from a whole value, to slices of
  // heads.
  Cells ToHeads(ValueId value, Cells cells, CellWriter& writer, Graph& graph) const;
  // The cut of the result before it is moved back, and the shape that it cuts.
  const Cut& heads() const { return heads_; }
  at::Tensor ShapeOf(ValueId value) const;
  Cells ToTokens(const Cells& result, CellWriter& writer) const;

 private:
  HeadExchange(const Node& node, const Values& shapes, std::map<ValueId, Cut> by_tensor, Cut tokens)
      : node_(node),
        shapes_(shapes),
        by_tensor_(std::move(by_tensor)),
        tokens_(std::move(tokens)) {}

  const Node& node_;
  const Values& shapes_;
  std::map<ValueId, Cut> by_tensor_;
  Cut tokens_;
  Cut heads_;
};

}  // namespace lockstep
