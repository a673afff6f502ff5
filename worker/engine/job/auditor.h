#pragma once

#include <optional>
#include <stdexcept>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/comm/activity.h"
#include "worker/engine/job/task.h"
#include "worker/engine/observe/tracer.h"
#include "worker/engine/train/session.h"

namespace lockstep {

// An audit got two different results for one computation. All ranks throw this together.
class WrongResult : public std::runtime_error {
 public:
  WrongResult(const std::string& text, std::optional<int> rank, bool would_recur)
      : std::runtime_error(text), rank_(rank), would_recur_(would_recur) {}

  // The rank whose device is at fault, if the audit could tell.
  std::optional<int> rank() const { return rank_; }
  // Whether another attempt would fare no better.
  bool would_recur() const { return would_recur_; }

 private:
  std::optional<int> rank_;
  bool would_recur_;
};

// Detects silent data corruption in one step. Each rank repeats the forward and the backward of
// another rank. Results do not depend on the mesh, so any difference is the fault of a device.
class Auditor {
 public:
  // Make the auditor before the step, which must run with `tracer()`. The arguments must outlive
  // it.
  Auditor(const Task& task, const Mesh& mesh, const Session& session, Activity& activity);

  Tracer& tracer() { return tracer_; }
  // Call between the step's backward and its update. Collective.
  absl::Status Check(int step);

 private:
  // The fingerprints of this rank's work, as computed by the rank `rotation` places before it.
  struct Pass {
    int rotation = 0;
    std::vector<int64_t> fingerprints;
  };

  // The first fingerprint in which two passes differ on any rank, and the ranks that may be at
  // fault.
  struct Dispute {
    size_t position = 0;
    std::set<int> suspects;
  };

  absl::StatusOr<Pass> Repeat(int step, int rotation) const;
  // Sends `from` to the rank `distance` after this one, and fills `to` from the one as far before.
  void Shift(const std::vector<at::Tensor>& from, const std::vector<at::Tensor>& to,
             int distance) const;
  std::optional<Dispute> Compare(const Pass& one, const Pass& other) const;

  const Task& task_;
  const Mesh& mesh_;
  const Session& session_;
  Activity& activity_;
  const int ranks_;
  std::vector<at::Tensor> buffers_;  // As they were before the step.
  Tracer tracer_;
};

}  // namespace lockstep
