#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/archive/shapes.h"
#include "worker/engine/archive/types.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// Turns the nodes of an archive's graph, and of the blocks within it, into ours. Its methods may
// throw Json::exception.
class NodeReader {
 public:
  // Maps each name that the archive has defined so far to what it stands for.
  using Scope = std::map<std::string, Argument>;

  // `graph` and `shapes` must outlive the reader.
  NodeReader(Precision precision, Graph& graph, RecordedShapes& shapes)
      : precision_(std::move(precision)), graph_(graph), shapes_(shapes) {}

  // Appends the nodes of the graph `source`, whose inputs are in `scope`, and returns its outputs.
  absl::StatusOr<std::vector<Argument>> Read(const Json& source, Scope scope,
                                             bool records_gradient = true);

 private:
  absl::StatusOr<Argument> ReadArgument(const Json& argument, const Scope& scope) const;
  absl::StatusOr<Argument> ReadKind(std::string_view kind, const Json& value,
                                    const Scope& scope) const;
  absl::StatusOr<Node> ReadCall(const Json& node, const Scope& scope) const;
  absl::Status ReadBlock(const Json& node, Scope& scope, bool records_gradient);
  void WidenTargets(Node& node);

  Precision precision_;
  Graph& graph_;
  RecordedShapes& shapes_;
};

}  // namespace lockstep
