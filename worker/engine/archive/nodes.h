#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/archive/own_operators.h"
#include "worker/engine/archive/shapes.h"
#include "worker/engine/archive/types.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Turns the nodes of an archive's graph, and of the blocks within it, into ours. Its methods may
// throw Json::exception.
class NodeReader {
 public:
  // Maps each name that the archive has defined so far to what it stands for.
  using Scope = std::map<std::string, Argument>;

  // The modes that the blocks around a node have set.
  struct Modes {
    bool records_gradient = true;
    bool follows_autocast = true;
  };

  // `model` must have its inputs, and must outlive the reader. For `suspends_autocast`, see
  // ExportNotes.
  NodeReader(Precision precision, bool suspends_autocast, Model& model)
      : precision_(std::move(precision)),
        suspends_autocast_(suspends_autocast),
        model_(model),
        graph_(model.graph),
        shapes_(model.recorded_shapes),
        linear_layers_(model.linear_layers),
        own_operators_(model.graph) {}

  // Appends the nodes of the graph `source`, whose inputs are in `scope`, and returns its outputs.
  absl::StatusOr<std::vector<Argument>> Read(const Json& source, Scope scope, Modes modes);

 private:
  absl::StatusOr<Argument> ReadArgument(const Json& argument, const Scope& scope) const;
  absl::StatusOr<Argument> ReadKind(std::string_view kind, const Json& value,
                                    const Scope& scope) const;
  absl::StatusOr<Node> ReadCall(const Json& node, const Scope& scope);
  absl::Status ReadBlock(const Json& node, Scope& scope, Modes modes);
  void WidenTargets(Node& node);

  Precision precision_;
  bool suspends_autocast_;
  Model& model_;
  Graph& graph_;
  RecordedShapes& shapes_;
  std::set<std::string>& linear_layers_;
  OwnOperators own_operators_;
};

}  // namespace lockstep
