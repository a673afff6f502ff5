#include "coordinator/store/shared_database.h"

#include "absl/time/clock.h"

namespace lockstep {

absl::Status SharedDatabase::Read(std::string_view sql, Database::Values values,
                                  absl::FunctionRef<absl::Status(const Database::Row&)> on_row) {
  const absl::MutexLock lock(mutex_);
  return database_.Query(sql, values, on_row);
}

absl::StatusOr<std::vector<std::string>> SharedDatabase::ReadTexts(std::string_view sql,
                                                                   Database::Values values) {
  const absl::MutexLock lock(mutex_);
  return database_.QueryTexts(sql, values);
}

absl::Status SharedDatabase::Write(WriteMode mode, Body body) {
  const absl::MutexLock lock(mutex_);
  const auto transact = [&] { return database_.Transaction([&] { return body(database_); }); };
  if (mode == WriteMode::kLazy) {
    RETURN_IF_ERROR(database_.Script("PRAGMA synchronous = NORMAL"));
    absl::Status status = transact();
    status.Update(database_.Script("PRAGMA synchronous = FULL"));
    return status;
  }
  absl::Status status = transact();
  if (mode != WriteMode::kUrgent || !absl::IsResourceExhausted(status)) return status;
  reserve_.Release();
  // SQLite then writes its log from the start again, which needs no new space.
  database_.Script("PRAGMA wal_checkpoint(RESTART)").IgnoreError();
  status = transact();
  reserve_.Refill();
  return status;
}

absl::Status SharedDatabase::Execute(std::string_view sql, Database::Values values) {
  return Write(WriteMode::kUrgent,
               [&](Database& database) { return database.Execute(sql, values); });
}

absl::StatusOr<std::vector<std::string>> SharedDatabase::ExecuteForTexts(std::string_view sql,
                                                                         Database::Values values) {
  absl::StatusOr<std::vector<std::string>> texts;
  RETURN_IF_ERROR(Write(WriteMode::kUrgent, [&](Database& database) {
    return (texts = database.QueryTexts(sql, values)).status();
  }));
  return texts;
}

absl::StatusOr<bool> SharedDatabase::ShrinkSome() {
  // A few free pages are soon used again.
  constexpr int64_t kSparePages = 256;
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const int64_t before, database_.Pragma("freelist_count"));
  if (before <= kSparePages) return false;
  RETURN_IF_ERROR(database_.Script("PRAGMA incremental_vacuum(64)"));
  ASSIGN_OR_RETURN(const int64_t after, database_.Pragma("freelist_count"));
  if (after > kSparePages && after < before) return true;
  // The file is cut only when the log is copied into it.
  RETURN_IF_ERROR(database_.Script("PRAGMA wal_checkpoint"));
  return false;
}

absl::Status SharedDatabase::CopyTo(Database& target) {
  const absl::MutexLock lock(mutex_);
  return database_.CopyTo(target, [&] {
    mutex_.unlock();
    absl::SleepFor(absl::Milliseconds(1));
    mutex_.lock();
  });
}

}  // namespace lockstep
