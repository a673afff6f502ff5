#include "coordinator/store/input_store.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace lockstep {

InputStore::Hold::Hold(InputStore& store) : store_(store) {
  const absl::MutexLock lock(store.mutex_);
  ++store.holds_;
}

absl::Status InputStore::Promise(const std::string& team, const std::string& digest,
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
      {digest, team, absl::ToUnixMicros(absl::Now()), OldestValid()});
}

void InputStore::Redeem(const std::string& team, const std::string& digest) {
  // If it fails, the promise lapses instead.
  database_
      .Execute("UPDATE promises SET count = count - 1 WHERE digest = ? AND team = ? AND count > 0",
               {digest, team})
      .IgnoreError();
}

absl::Status InputStore::CheckOwner(const std::string& team, const std::string& digest) {
  ASSIGN_OR_RETURN(
      const auto rows,
      database_.Texts("SELECT 1 FROM promises WHERE digest = ?1 AND team = ?2 AND count > 0"
                      " UNION ALL SELECT 1 FROM files CROSS JOIN jobs ON id = job WHERE digest = "
                      "?1 AND team = ?2"
                      " UNION ALL SELECT 1 FROM shards CROSS JOIN jobs ON id = job WHERE digest = "
                      "?1 AND team = ?2"
                      " LIMIT 1",
                      {digest, team}));
  return rows.empty() ? NoSuchFile(digest) : absl::OkStatus();
}

absl::StatusOr<std::vector<DigestStore::Stored>> InputStore::Unwanted(
    const std::set<std::string>& jobs) {
  std::vector<DigestStore::Stored> unwanted;
  for (DigestStore::Stored& file : files_.List()) {
    const absl::MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(const bool is_wanted, IsWanted(file.digest, jobs));
    if (!is_wanted) unwanted.push_back(std::move(file));
  }
  return unwanted;
}

void InputStore::Discard(const std::string& digest) {
  const absl::MutexLock lock(mutex_);
  if (!is_held() && !IsWanted(digest, {}).value_or(true)) files_.Erase(digest);
}

absl::Status InputStore::ForgetLapsedPromises() {
  return database_.Execute("DELETE FROM promises WHERE count = 0 OR time < ?", {OldestValid()});
}

absl::StatusOr<bool> InputStore::IsWanted(const std::string& digest,
                                          const std::set<std::string>& but_by) {
  if (arriving_.contains(digest)) return true;
  // One more than could be excused is enough to tell.
  ASSIGN_OR_RETURN(
      const auto users,
      database_.Texts("SELECT '' FROM promises WHERE digest = ?1 AND count > 0 AND time >= ?2"
                      " UNION ALL SELECT job FROM files WHERE digest = ?1 LIMIT ?3",
                      {digest, OldestValid(), std::ssize(but_by) + 1}));
  return std::ranges::any_of(users, [&](const auto& job) { return !but_by.contains(job); });
}

int64_t InputStore::OldestValid() const { return absl::ToUnixMicros(absl::Now() - grace_); }

}  // namespace lockstep
