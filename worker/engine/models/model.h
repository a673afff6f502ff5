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
// Globs of the weights that a tensor cut splits; see Model.TensorPlan in job_spec.proto.
struct TensorPlan {
  std::vector<std::string> column;
  std::vector<std::string> row;
  // If known, the attention heads that must not be split: those of the keys and values.
  int64_t heads = 0;
};

struct Model {
  // Every tensor of the graph as a meta tensor, for one tile's `inputs`, which are meta tensors
  // too. Shapes that do not fit throw. Without the labels it leaves out the loss.
  Values ShapesFor(const std::vector<at::Tensor>& inputs) const;

  Graph graph;
  // One for each entry of `graph.state`.
  std::vector<InitialValue> initial;
  // With which Transformers loads an export; empty for an archive.
  std::string config_json;
  // Ends each document of a JSON Lines file.
  std::optional<int64_t> end_token;
  TensorPlan tensor_plan;
  // What a model with a `target` of the job's loss gives before that loss.
  ValueId prediction = -1;
  // Whether the tiles' losses may not add up to the loss of the whole batch.
  bool loss_depends_on_cut = false;
  // If the model's file records shapes: the values that it knows as meta tensors, given the inputs.
  std::function<Values(const Graph&, const std::vector<at::Tensor>& inputs)> recorded_shapes;
  std::vector<std::string> warnings;
};

}  // namespace lockstep
