#pragma once

#include <functional>
#include <map>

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
  // Whether to take sketches too, from which the distance to another run is estimated.
  bool sketches = false;
  // Null unless the run is a probe: a twin or a replay that a verdict asked for. A probe saves
  // nothing.
  const v1::Probe* probe = nullptr;
  // Each checkpoint's shards go into a subfolder of this.
  Path folder;
  // Whether that folder is the shards' final place, so that they must be synced to disk.
  bool writes_durably = false;
  // The checkpoint from which to resume, if any.
  const v1::Checkpoint* restore = nullptr;
  ShardOpener open_shard;
  // For a probe of a script's steps: returns the parameters' values before a step, by index.
  std::function<absl::StatusOr<std::map<int, InitialValue>>(int step)> weights_before = nullptr;
  // Sends a report to the worker, from any thread. Rank 0 reports each step, and every rank reports
  // its shards of each checkpoint. The result is true if the run should save and stop.
  std::function<absl::StatusOr<bool>(const v1::Report&)> report;
  Activity& activity;
  // The caller owns the writer, so that Train can return a failure without waiting for a write.
  BackgroundWriter& writer;
};

// Runs one rank's training loop for an attempt, and saves its last step. The exceptions of LibTorch
// and of the communicator pass through.
absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting);

}  // namespace lockstep
