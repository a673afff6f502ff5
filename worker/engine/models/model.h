#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/models/initial_value.h"

namespace lockstep {

// A graph, and how its state starts. It holds no weights.
struct Model {
  Graph graph;
  // One for each entry of `graph.state`.
  std::vector<InitialValue> initial;
  // With which Transformers loads an export; empty for an archive.
  std::string config_json;
  // Ends each document of a JSON Lines file.
  std::optional<int64_t> end_token;
  // Whether the tiles' losses may not add up to the loss of the whole batch.
  bool loss_depends_on_cut = false;
  // If the model's file records shapes: the values that it knows as meta tensors, given the inputs.
  std::function<Values(const Graph&, const std::vector<at::Tensor>& inputs)> recorded_shapes;
  std::vector<std::string> warnings;
};

}  // namespace lockstep
