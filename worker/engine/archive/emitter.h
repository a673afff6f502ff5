#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// Appends the nodes that stand for one node of an archive. They keep its module, source and mode.
class Emitter {
 public:
  // `graph` must outlive the emitter.
  Emitter(Graph& graph, Node origin) : graph_(graph), origin_(std::move(origin)) {}

  const Node& origin() const { return origin_; }
  // The origin's argument of this name, which it must have.
  const Argument& operator[](std::string_view name) const;

  // Returns the call's one result. A call that fits no schema throws.
  Argument Call(std::string_view op, std::vector<Argument> positional, NamedArguments named = {});
  // Makes the last call's result that of the origin.
  void Yield(size_t result = 0) { graph_.nodes.back().results = {origin_.results.at(result)}; }

 private:
  Graph& graph_;
  Node origin_;
};

}  // namespace lockstep
