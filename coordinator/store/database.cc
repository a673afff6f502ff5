#include "coordinator/store/database.h"

#include "absl/cleanup/cleanup.h"
#include "absl/functional/overload.h"
#include "common/status.h"

namespace lockstep {

std::string_view Database::Row::Bytes(int column) const {
  const void* bytes = sqlite3_column_blob(statement_, column);
  return {static_cast<const char*>(bytes),
          static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

absl::Status ParseStored(std::string_view bytes, google::protobuf::MessageLite& message) {
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError("the job database has a damaged row");
}

absl::Status Database::Row::Parse(int column, google::protobuf::MessageLite& message) const {
  return ParseStored(Bytes(column), message);
}

absl::StatusOr<Database> Database::Open(const Path& path) {
  Database database;
  database.path_ = path;
  sqlite3* connection = nullptr;
  const int result = sqlite3_open(path.c_str(), &connection);
  database.connection_.reset(connection);
  if (result != SQLITE_OK) return database.Failure();
  // Only one process uses a state folder, so the exclusive mode costs nothing. In that mode the
  // write-ahead log needs no shared memory, which network file systems lack. The log is kept
  // short, as other threads wait while it is copied into the database.
  RETURN_IF_ERROR(
      database.Script("PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = INCREMENTAL;"
                      "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8000000;"
                      "PRAGMA wal_autocheckpoint = 250;"
                      "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"));
  return database;
}

absl::Status Database::Script(const char* sql) {
  if (sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr) != SQLITE_OK)
    return Failure();
  return absl::OkStatus();
}

absl::Status Database::Execute(std::string_view sql, Values values) {
  return Query(sql, values, [](const Row&) { return absl::OkStatus(); });
}

absl::Status Database::Query(std::string_view sql, Values values,
                             absl::FunctionRef<absl::Status(const Row&)> on_row) {
  auto known = statements_.find(sql);
  if (known == statements_.end()) {
    sqlite3_stmt* prepared = nullptr;
    if (sqlite3_prepare_v2(connection_.get(), sql.data(), static_cast<int>(sql.size()), &prepared,
                           nullptr) != SQLITE_OK) {
      return Failure();
    }
    known = statements_.try_emplace(std::string(sql), prepared, sqlite3_finalize).first;
  }
  sqlite3_stmt* const statement = known->second.get();
  const absl::Cleanup reset = [statement] { sqlite3_reset(statement); };
  int index = 0;
  const auto bind =
      absl::Overload{[&](int64_t value) { return sqlite3_bind_int64(statement, index, value); },
                     [&](double value) { return sqlite3_bind_double(statement, index, value); },
                     [&](std::string_view text) {
                       return sqlite3_bind_text64(statement, index, text.data(), text.size(),
                                                  SQLITE_STATIC, SQLITE_UTF8);
                     },
                     [&](Blob blob) {
                       return sqlite3_bind_blob64(statement, index, blob.bytes.data(),
                                                  blob.bytes.size(), SQLITE_STATIC);
                     }};
  for (const auto& value : values) {
    ++index;
    if (std::visit(bind, value) != SQLITE_OK) return Failure();
  }
  int result = SQLITE_OK;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW) RETURN_IF_ERROR(on_row(Row(statement)));
  return result == SQLITE_DONE ? absl::OkStatus() : Failure();
}

absl::StatusOr<std::vector<std::string>> Database::QueryTexts(std::string_view sql, Values values) {
  std::vector<std::string> texts;
  RETURN_IF_ERROR(Query(sql, values, [&](const Row& row) {
    texts.emplace_back(row.Bytes(0));
    return absl::OkStatus();
  }));
  return texts;
}

absl::StatusOr<int64_t> Database::Pragma(std::string_view name) {
  int64_t value = 0;
  RETURN_IF_ERROR(Query(absl::StrCat("PRAGMA ", name), {}, [&](const Row& row) {
    value = row.Integer(0);
    return absl::OkStatus();
  }));
  return value;
}

absl::Status Database::Transaction(absl::FunctionRef<absl::Status()> body) {
  RETURN_IF_ERROR(Execute("BEGIN", {}));
  absl::Status status = body();
  if (status.ok()) status = Execute("COMMIT", {});
  if (!status.ok()) Script("ROLLBACK").IgnoreError();  // SQLite may have rolled back already.
  return status;
}

absl::Status Database::CopyTo(Database& target, absl::FunctionRef<void()> between) {
  constexpr int kPagesAtOnce = 256;
  // Otherwise the last step would wait until the whole copy is on the disk.
  RETURN_IF_ERROR(target.Script("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF"));
  sqlite3_backup* copy =
      sqlite3_backup_init(target.connection_.get(), "main", connection_.get(), "main");
  if (copy == nullptr) return target.Failure();
  int result = SQLITE_OK;
  while ((result = sqlite3_backup_step(copy, kPagesAtOnce)) == SQLITE_OK) between();
  sqlite3_backup_finish(copy);
  return result == SQLITE_DONE ? absl::OkStatus() : target.Failure();
}

absl::Status Database::Failure() const {
  const int cause = sqlite3_system_errno(connection_.get());
  const int code = sqlite3_errcode(connection_.get());
  const bool is_full = code == SQLITE_FULL || ((code == SQLITE_IOERR || code == SQLITE_CANTOPEN) &&
                                               (cause == ENOSPC || cause == EDQUOT));
  if (is_full) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot write ", path_.string(),
                     ": No space left on device; make room, for instance with `lockstep delete`"));
  }
  return absl::InternalError(absl::StrCat(path_.string(), ": ", sqlite3_errmsg(connection_.get())));
}

}  // namespace lockstep
