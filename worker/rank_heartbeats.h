#pragma once

#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Keeps the last heartbeat of each of an attempt's ranks on this worker, to detect a stall.
// Thread-safe.
class RankHeartbeats {
 public:
  explicit RankHeartbeats(absl::Duration step_timeout) : timeout_(step_timeout) {}

  // Starts the deadlines of a rank that is about to be launched.
  void Expect(int rank, absl::Time now);
  // Stops watching a rank that has ended.
  void Forget(int rank);
  void Record(const v1::Position& position, absl::Time now);

  // Whether any rank has sent no heartbeat, or made no progress, for longer than the step timeout.
  // A rank that loads or saves its state has TransferLimit longer to make progress.
  //
  // Call it often. A long gap between calls is taken to mean that the worker itself was suspended,
  // and restarts the deadlines.
  bool AnyOverdue(absl::Time now);
  // What each rank was last doing, with `silent` and `gpu_hangs` filled in.
  std::vector<v1::Position> Positions(absl::Time now);

 private:
  struct Rank {
    v1::Position position;
    absl::Time heard;
    absl::Time progressed;
    bool has_spoken = false;
  };

  const absl::Duration timeout_;
  absl::Mutex mutex_;
  std::map<int, Rank> ranks_;
  absl::Time checked_ = absl::InfinitePast();
};

}  // namespace lockstep
