#pragma once

#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// The last that was heard of an attempt's ranks on this worker. Thread-safe.
class RankHeartbeats {
 public:
  explicit RankHeartbeats(absl::Duration step_timeout) : timeout_(step_timeout) {}

  void Expect(int rank, absl::Time now);
  void Forget(int rank);
  void Record(const v1::Position& position, absl::Time now);

  // Whether a rank has been silent, or has not got on, for longer than the timeout, or than
  // kTransferLimit more while it loads or saves. Call it often:
  // a long gap means that the worker itself was held up, and starts the deadlines again.
  bool AnyOverdue(absl::Time now);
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
