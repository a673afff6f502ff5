// A thin layer over SQLite. Values are always bound, never spliced into SQL.
#pragma once

#include <sqlite3.h>

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "google/protobuf/message_lite.h"

namespace lockstep {

// Bytes to bind as a BLOB. A bare string is bound as text.
struct Blob {
  std::string_view bytes;
};

// Returns DataLoss unless the bytes of a column hold a message of this type.
absl::Status ParseStored(std::string_view bytes, google::protobuf::MessageLite& message);

// One connection to a database. Not thread-safe. Writes return ResourceExhausted on a full disk.
class Database {
 public:
  using Values = std::initializer_list<std::variant<int64_t, double, std::string_view, Blob>>;

  // One row of a result. It is valid only during the callback that receives it.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const { return sqlite3_column_int64(statement_, column); }
    double Real(int column) const { return sqlite3_column_double(statement_, column); }
    std::string_view Bytes(int column) const;
    // Returns DataLoss if the column does not hold a message of this type.
    absl::Status Parse(int column, google::protobuf::MessageLite& message) const;

   private:
    sqlite3_stmt* statement_;
  };

  static absl::StatusOr<Database> Open(const Path& path);

  const Path& path() const { return path_; }

  // Runs statements that take no values.
  absl::Status Script(const char* sql);
  absl::Status Execute(std::string_view sql, Values values);
  absl::Status Query(std::string_view sql, Values values,
                     absl::FunctionRef<absl::Status(const Row&)> on_row);
  // Returns the first column of each row.
  absl::StatusOr<std::vector<std::string>> QueryTexts(std::string_view sql, Values values);
  // Returns the value of a pragma that is a number.
  absl::StatusOr<int64_t> Pragma(std::string_view name);

  // Runs `body` in a transaction, which commits durably if it returns OK and rolls back if not.
  absl::Status Transaction(absl::FunctionRef<absl::Status()> body);

  // Copies the database to `target` in small steps, and calls `between` after each. What this
  // connection writes during `between` reaches the copy too.
  absl::Status CopyTo(Database& target, absl::FunctionRef<void()> between);

 private:
  Database() = default;
  absl::Status Failure() const;

  std::unique_ptr<sqlite3, decltype(&sqlite3_close)> connection_{nullptr, sqlite3_close};
  Path path_;
  // The prepared statements, by their SQL.
  std::map<std::string, std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)>, std::less<>>
      statements_;
};

}  // namespace lockstep
