#include "coordinator/store/shared_database.h"

#include "absl/time/clock.h"
#include "common/status.h"

namespace lockstep {

absl::Status SharedDatabase::Read(std::string_view sql, Database::Values values,
                                  absl::FunctionRef<absl::Status(const Database::Row&)> on_row) {
  const absl::MutexLock lock(mutex_);
  return database_.Query(sql, values, on_row);
}

absl::StatusOr<std::vector<std::string>> SharedDatabase::Texts(std::string_view sql,
                                                               Database::Values values) {
  std::vector<std::string> texts;
  RETURN_IF_ERROR(Read(sql, values, [&](const Database::Row& row) {
    texts.emplace_back(row.Bytes(0));
    return absl::OkStatus();
  }));
  return texts;
}

absl::Status SharedDatabase::Write(Body body) {
  const absl::MutexLock lock(mutex_);
  return database_.Transaction(body);
}

absl::Status SharedDatabase::WriteLazily(Body body) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(database_.Script("PRAGMA synchronous = NORMAL"));
  absl::Status status = database_.Transaction(body);
  status.Update(database_.Script("PRAGMA synchronous = FULL"));
  return status;
}

absl::Status SharedDatabase::WriteUrgently(Body body) {
  const absl::MutexLock lock(mutex_);
  absl::Status status = database_.Transaction(body);
  if (!absl::IsResourceExhausted(status)) return status;
  reserve_.Release();
  // An emptied log is written again from its start, and needs no new space.
  database_.Script("PRAGMA wal_checkpoint(RESTART)").IgnoreError();
  status = database_.Transaction(body);
  reserve_.Take();
  return status;
}

absl::Status SharedDatabase::Execute(std::string_view sql, Database::Values values) {
  return WriteUrgently([&] { return database_.Execute(sql, values); });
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
