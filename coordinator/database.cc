#include "coordinator/database.h"

#include "absl/functional/overload.h"
#include "common/status.h"

namespace lockstep {

std::string_view Database::Row::Bytes(int column) const {
  const void* bytes = sqlite3_column_blob(statement_, column);
  return {static_cast<const char*>(bytes),
          static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

absl::StatusOr<Database> Database::Open(const Path& path) {
  Database database;
  database.path_ = path;
  sqlite3* connection = nullptr;
  const int result = sqlite3_open(path.c_str(), &connection);
  database.connection_.reset(connection);
  if (result != SQLITE_OK) return database.Failure();
  // The state folder's lock admits one process, and in exclusive mode the log needs no shared
  // memory, which network file systems lack.
  RETURN_IF_ERROR(database.Script(
      "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
      "PRAGMA foreign_keys = ON"));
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
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(connection_.get(), sql.data(), static_cast<int>(sql.size()), &statement,
                         nullptr) != SQLITE_OK) {
    return Failure();
  }
  const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> owner(statement,
                                                                         sqlite3_finalize);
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

absl::Status Database::Transaction(absl::FunctionRef<absl::Status()> body) {
  RETURN_IF_ERROR(Script("BEGIN"));
  absl::Status status = body();
  if (status.ok()) status = Script("COMMIT");
  if (!status.ok()) Script("ROLLBACK").IgnoreError();  // SQLite may have rolled back already.
  return status;
}

absl::Status Database::Failure() const {
  return absl::InternalError(absl::StrCat(path_.string(), ": ", sqlite3_errmsg(connection_.get())));
}

}  // namespace lockstep
