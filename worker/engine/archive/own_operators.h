#pragma once

#include <map>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// Turns the calls of python/lockstep/_transformers/operators.py into nodes.
class OwnOperators {
 public:
  // `graph` must have its inputs, and must outlive this object.
  explicit OwnOperators(Graph& graph) : graph_(graph) {}

  // Returns a node with no results yet. It first appends any node that the call needs, in the
  // module `module`.
  //   InvalidArgument: there is no such operator, or the arguments do not fit it.
  absl::StatusOr<Node> Make(std::string_view name, NamedArguments arguments,
                            const std::string& module);

 private:
  absl::Status UseCausalMask(const std::string& module, NamedArguments& arguments);

  Graph& graph_;
  // The results of lockstep::causal_mask for each window, which all layers share.
  std::map<int64_t, std::vector<ValueId>> masks_;
};

}  // namespace lockstep
