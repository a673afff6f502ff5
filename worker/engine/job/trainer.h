#pragma once

#include <functional>

#include "absl/status/status.h"
#include "common/io/file.h"
#include "lockstep/v1/report.pb.h"
#include "worker/engine/checkpoint/background_writer.h"
#include "worker/engine/comm/activity.h"
#include "worker/engine/files/sharded.h"
#include "worker/engine/job/task.h"
#include "worker/engine/mesh/mesh.h"

namespace lockstep {

struct TrainerSetting {
  // Whether to fingerprint every tensor at every step, for a comparison.
  bool observes = false;
  bool sketches = false;
  // Null unless the run is one. A probe saves nothing.
  const v1::Probe* probe = nullptr;
  // Takes a folder of shards for each checkpoint.
  Path folder;
  // Whether the shards stay there, and so must reach the disk.
  bool writes_durably = false;
  // The checkpoint from which to go on, if any.
  const v1::Checkpoint* restore = nullptr;
  ShardOpener open_shard;
  // Rank 0 reports each step, and every rank its part of each checkpoint, from any thread. The
  // answer is true if the run should save and end.
  std::function<absl::StatusOr<bool>(const v1::Report&)> report;
  Activity& activity;
  // It may go on writing after Train has failed, so that the failure can be told at once.
  BackgroundWriter& writer;
};

// Trains one rank of an attempt, up to the checkpoint of its last step. LibTorch's and the
// communicator's exceptions pass through.
absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting);

}  // namespace lockstep
