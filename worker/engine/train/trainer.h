#pragma once

#include <functional>

#include "absl/status/status.h"
#include "common/file.h"
#include "lockstep/v1/report.pb.h"
#include "worker/engine/mesh/mesh.h"
#include "worker/engine/train/task.h"

namespace lockstep {

struct TrainerSetting {
  // Whether to fingerprint every tensor at every step, for a comparison.
  bool observes = false;
  // Takes the checkpoint's shards.
  Path folder;
  // Rank 0 reports each step, and every rank its end.
  std::function<absl::Status(const v1::Report&)> report;
};

// Trains one rank of a run, from its first step to its last checkpoint. LibTorch's and the
// communicator's exceptions pass through.
absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting);

}  // namespace lockstep
