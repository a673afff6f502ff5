#include "worker/rank_heartbeats.h"

#include <algorithm>

#include "common/net/lease.h"

namespace lockstep {

void RankHeartbeats::Expect(int rank, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  (ranks_[rank] = {{}, now, now}).position.set_rank(rank);
}

void RankHeartbeats::Forget(int rank) {
  const absl::MutexLock lock(mutex_);
  ranks_.erase(rank);
}

void RankHeartbeats::Record(const v1::Position& position, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  const auto found = ranks_.find(position.rank());
  if (found == ranks_.end()) return;
  Rank& rank = found->second;
  const bool has_progressed = position.progress() != rank.position.progress();
  rank = {position, now, has_progressed ? now : rank.progressed, true};
}

bool RankHeartbeats::AnyOverdue(absl::Time now) {
  // Loading the program's libraries from a cold disk can take this long.
  constexpr absl::Duration kLeastStartLimit = absl::Seconds(20);
  const absl::MutexLock lock(mutex_);
  const bool was_held_up = now - std::exchange(checked_, now) > timeout_ / 2;
  bool any = false;
  for (auto& [number, rank] : ranks_) {
    if (was_held_up) rank.heard = rank.progressed = now;
    const absl::Duration extra = rank.position.has_progress()
                                     ? absl::ZeroDuration()
                                     : TransferLimit(rank.position.checkpoint_bytes());
    any = any || now - rank.progressed > timeout_ + extra ||
          now - rank.heard > (rank.has_spoken ? timeout_ : std::max(timeout_, kLeastStartLimit));
  }
  return any;
}

std::vector<v1::Position> RankHeartbeats::Positions(absl::Time now) {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::Position> positions;
  for (const auto& [number, rank] : ranks_) {
    v1::Position& position = positions.emplace_back(rank.position);
    position.set_silent(now - rank.heard > std::min(timeout_ / 2, absl::Seconds(5)));
    position.set_gpu_hangs(absl::Seconds(position.gpu_busy_seconds()) > timeout_ / 2);
  }
  return positions;
}

}  // namespace lockstep
