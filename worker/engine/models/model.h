#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "worker/engine/files/sharded.h"
#include "worker/engine/graph/call.h"
#include "worker/engine/graph/recorded_shapes.h"
#include "worker/engine/models/adapter.h"
#include "worker/engine/models/initial_value.h"
#include "worker/engine/models/transformers_class.h"

namespace lockstep {

// The names of the outputs by which the built-in losses find a model's results.

// Scores over classes, with one row for each prediction. A language model has a row for each token.
inline constexpr std::string_view kLogitsOutput = "logits";
// What is compared with the data's `target`, of the shape [rows, channels, spatial sizes...].
inline constexpr std::string_view kPredictionOutput = "prediction";
// The embeddings of each sample's crops, of the shape [rows, crops, width].
inline constexpr std::string_view kEmbeddingsOutput = "embeddings";
// The model's input as lockstep::watch returns it, for a loss that differentiates the prediction.
inline constexpr std::string_view kWatchedInputOutput = "watched_input";

// Says by globs which weights a tensor cut shards; see Model.TensorPlan in job_spec.proto.
struct TensorPlan {
  std::vector<std::string> column;
  std::vector<std::string> row;
  // The number of key/value heads, none of which may be split, or 0 if it is unknown.
  int64_t heads = 0;
  // A config's plan serves all variants of a model, so some of its globs may match nothing.
  bool is_from_config = false;
};

// A graph, and how its state starts. A model holds no weights.
struct Model {
  // Returns every tensor of the graph as a meta tensor, given the meta tensors of one micro-batch's
  // `inputs`. Throws if shapes do not fit. If `inputs` leaves out the target, it stops at the
  // prediction.
  Values ShapesFor(const std::vector<at::Tensor>& inputs) const;

  bool is_imported() const { return !recorded_shapes.empty(); }
  // Whether it is a class of Transformers with the loss of the next token.
  bool predicts_next_token() const {
    return transformers_class && transformers_class->task == "CAUSAL_LM";
  }
  // The field of a job that gives an imported model, for messages.
  std::string_view field() const {
    return transformers_class ? "model.hugging_face" : "model.exported";
  }
  Graph graph;
  // Holds the initial value of each entry of `graph.state`.
  std::vector<InitialValue> initial;
  // The config.json with which Transformers loads an export. Other models have none.
  std::string config_json;
  // The token that ends each document of a JSON Lines file.
  std::optional<int64_t> end_token;
  TensorPlan tensor_plan;
  // Says why a step on several micro-batches may differ from one on the whole batch, by more than
  // rounding. It is empty if the passes found no such operator. Batch norm is left out, as the job
  // decides whether that is synchronised.
  std::string cut_dependence;
  // The conditions on the inputs' sizes, in Python, under which an imported graph was traced.
  std::vector<std::string> size_conditions;
  // Says how an imported graph in eval mode is known to differ from its model, or is empty.
  std::string eval_difference;
  // Whether the exporter has made every random draw of the graph have no effect in eval mode.
  bool eval_ignores_draws = false;
  // The shapes that an imported model's file records. A built-in model's are inferred instead.
  RecordedShapes recorded_shapes;
  std::vector<std::string> warnings;
  std::optional<TransformersClass> transformers_class;
  // The indices of the state for which an archive has no values. They start as NaN, unless weights
  // are loaded into them.
  std::vector<int> without_values;
  // Names a block in which the model's code turns autocast off, and its archive does not.
  std::string unsuspended_block;
  // The paths of an imported model's modules that are linear layers.
  std::set<std::string> linear_layers;
  // Where the initial values of the state at these indices lie in the job's inputs.
  std::map<int, std::vector<Extent>> extents;
  std::optional<Adapter> adapter;
};

}  // namespace lockstep
