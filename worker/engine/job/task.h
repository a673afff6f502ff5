#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/data/samples.h"
#include "worker/engine/optim/recipe.h"
#include "worker/engine/partition/partition.h"
#include "worker/engine/schedule/deal.h"
#include "worker/engine/train/memory_options.h"

namespace lockstep {

// All that a rank needs to know of a run: its model, data and settings, checked against one
// another.
struct Task {
  // The row at which a micro-batch starts in a full batch. For `deal.tiles` it is the batch's size.
  int64_t FirstRow(int tile) const { return PartStart(spec.batch_size(), deal.tiles, tile); }
  // The same for a batch of `rows`. A short batch shortens or empties its last micro-batches. Under
  // `loss.whole_batch` every micro-batch takes part in the loss, so all get rows or else only one.
  int64_t FirstRow(int tile, int64_t rows) const;
  // A micro-batch's size in a batch of `rows`.
  int64_t RowsOf(int tile, int64_t rows) const {
    return FirstRow(tile + 1, rows) - FirstRow(tile, rows);
  }

  // Partitions the model for the ranks at these coordinates of the tensor and the spatial axis, and
  // at the coordinate `expert` of the expert axis.
  absl::StatusOr<Part> PartAt(PerAxis<int> coordinates, const Values& tile_shapes,
                              int expert = 0) const;
  // The number of tensors that the optimizer keeps for a trained parameter.
  int64_t OptimizerSlots(int index) const;

  // The size of a checkpoint in which every trainable parameter has optimizer state.
  int64_t CheckpointBytes() const;

  v1::JobSpec spec;  // `arithmetic` is set, and so is `steps` even if the job gave `epochs`.
  std::string why_not_portable;  // As in RunPlan.
  Deal deal;
  ModelCut cut;
  std::optional<at::ScalarType> autocast;
  MemoryOptions memory_options;
  // The first unit of each stage, and then the number of units.
  std::vector<int> stages;
  Model model;
  // The model's values as meta tensors, for a typical micro-batch. It is empty if nothing needs
  // them.
  Values shapes;
  std::vector<ParameterRule> rules;
  Samples samples;
  std::optional<Samples> validation;
};

// Opens the model and the data of a resolved run, and reads no weights. An InvalidArgument error
// names the field or the file at fault. Layers whose shapes do not fit throw c10::Error.
absl::StatusOr<Task> PrepareTask(const v1::JobSpec& spec, const Inputs& inputs,
                                 const TextWork& work);

// Writes the tokens of the run's training or validation text to `output`, and returns their digest.
absl::StatusOr<std::string> TokeniseText(const v1::JobSpec& spec, bool is_validation,
                                         const Inputs& inputs, const Path& output);

}  // namespace lockstep
