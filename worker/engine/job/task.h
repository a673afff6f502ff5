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

// A run whose model, data and recipe have been checked against one another.
struct Task {
  // Where a tile starts in a full batch. Tile `deal.tiles` starts at its end.
  int64_t FirstRow(int tile) const { return PartStart(spec.batch_size(), deal.tiles, tile); }
  // The same in a batch of `rows`, which lacks the last rows of a full one.
  int64_t RowsOf(int tile, int64_t rows) const {
    return std::min(FirstRow(tile + 1), rows) - std::min(FirstRow(tile), rows);
  }

  // The part of the ranks at these coordinates of the tensor and the spatial axis.
  absl::StatusOr<Part> PartAt(PerAxis<int> coordinates, const Values& tile_shapes) const;

  v1::JobSpec spec;  // With `steps`.
  Deal deal;
  ModelCut cut;
  std::optional<at::ScalarType> autocast;
  Savers savers;
  // The first unit of each stage, and then the number of units.
  std::vector<int> stages;
  Model model;
  // Of the model's values, for a tile that stands for all; empty if nothing needs them.
  Values shapes;
  std::vector<ParameterRule> rules;
  Samples samples;
  std::optional<Samples> validation;
};

// `spec` is a resolved run. It reads no weights. InvalidArgument names the field or the
// file; layers whose shapes do not fit throw.
absl::StatusOr<Task> PrepareTask(const v1::JobSpec& spec, const Inputs& inputs,
                                 const TextWork& work);

// What makes the result depend on `cut.data` by more than rounding; empty if nothing does.
std::string CutDependence(const Task& task);

}  // namespace lockstep
