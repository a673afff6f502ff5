#include "coordinator/store/input_store.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace lockstep {

InputStore::RemovalPause::RemovalPause(InputStore& store) : store_(store) {
  const absl::MutexLock lock(store.mutex_);
  ++store.pauses_;
}

absl::Status InputStore::Reserve(const std::string& team, const std::string& digest,
                                 absl::FunctionRef<absl::Status()> provide) {
  mutex_.lock();
  const absl::Cleanup arrived = [this, entry = arriving_.insert(digest)] {
    const absl::MutexLock lock(mutex_);
    arriving_.erase(entry);
  };
  mutex_.unlock();
  RETURN_IF_ERROR(provide());
  return database_.Execute(
      "INSERT INTO promises VALUES (?1, ?2, 1, ?3)"
      " ON CONFLICT DO UPDATE SET count = iif(time < ?4, 1, count + 1), time = ?3",
      {digest, team, absl::ToUnixMicros(absl::Now()), ExpiryLimit()});
}

void InputStore::EndReservation(const std::string& team, const std::string& digest) {
  // If this fails, the reservation expires instead.
  database_
      .Execute("UPDATE promises SET count = count - 1 WHERE digest = ? AND team = ? AND count > 0",
               {digest, team})
      .IgnoreError();
}

absl::Status InputStore::CheckOwner(const std::string& team, const std::string& digest) {
  ASSIGN_OR_RETURN(const auto rows,
                   database_.ReadTexts(
                       "SELECT 1 FROM promises WHERE digest = ?1 AND team = ?2 AND count > 0"
                       " UNION ALL SELECT 1 FROM files CROSS JOIN jobs ON id = job WHERE digest = "
                       "?1 AND team = ?2"
                       " UNION ALL SELECT 1 FROM shards CROSS JOIN jobs ON id = job WHERE digest = "
                       "?1 AND team = ?2"
                       " LIMIT 1",
                       {digest, team}));
  return rows.empty() ? NoSuchFile(digest) : absl::OkStatus();
}

absl::StatusOr<std::vector<DigestStore::Stored>> InputStore::ListUnused(
    const std::set<std::string>& doomed_jobs) {
  std::vector<DigestStore::Stored> unused;
  for (DigestStore::Stored& file : files_.List()) {
    const absl::MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(const bool is_used, IsUsed(file.digest, doomed_jobs));
    if (!is_used) unused.push_back(std::move(file));
  }
  return unused;
}

void InputStore::RemoveIfUnused(const std::string& digest) {
  const absl::MutexLock lock(mutex_);
  if (!is_removal_paused() && !IsUsed(digest, {}).value_or(true)) files_.Erase(digest);
}

absl::Status InputStore::DropExpiredReservations() {
  return database_.Execute("DELETE FROM promises WHERE count = 0 OR time < ?", {ExpiryLimit()});
}

absl::StatusOr<bool> InputStore::IsUsed(const std::string& digest,
                                        const std::set<std::string>& doomed_jobs) {
  if (arriving_.contains(digest)) return true;
  // With one row more than there are doomed jobs, at least one user is not among them.
  ASSIGN_OR_RETURN(
      const auto users,
      database_.ReadTexts("SELECT '' FROM promises WHERE digest = ?1 AND count > 0 AND time >= ?2"
                          " UNION ALL SELECT job FROM files WHERE digest = ?1 LIMIT ?3",
                          {digest, ExpiryLimit(), std::ssize(doomed_jobs) + 1}));
  return std::ranges::any_of(users, [&](const auto& job) { return !doomed_jobs.contains(job); });
}

int64_t InputStore::ExpiryLimit() const { return absl::ToUnixMicros(absl::Now() - grace_); }

}  // namespace lockstep
