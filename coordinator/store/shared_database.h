#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "coordinator/store/database.h"
#include "coordinator/store/disk_reserve.h"

namespace lockstep {

// Consecutive items of a list. A list starts at cursor 0.
template <typename Item>
struct ListPage {
  std::vector<Item> items;
  // The cursor from which to ask for the items that follow.
  int64_t cursor = 0;
  bool more = false;
};

// A thread-safe view of one database connection, which all stores share. The holder of the
// cluster's lock may be waiting for it, so every query and transaction must be short however large
// a job is.
class SharedDatabase {
 public:
  // The statements of a transaction. It must use the connection that it is given, as this object
  // stays locked while it runs.
  using Body = absl::FunctionRef<absl::Status(Database&)>;

  enum class WriteMode : uint8_t {
    // The write is on the disk when the call returns.
    kDurable,
    // The write survives a crash of this process, but may be lost with the host until the next
    // durable write.
    kLazy,
    // The write is durable, and is tried again with the reserved space if the disk is full. Its
    // body may therefore run twice.
    kUrgent,
  };

  // `database` must outlive this object.
  SharedDatabase(Database& database, DiskReserve reserve)
      : database_(database), reserve_(std::move(reserve)) {}

  absl::Status Read(std::string_view sql, Database::Values values,
                    absl::FunctionRef<absl::Status(const Database::Row&)> on_row);
  // Returns the first column of each row.
  absl::StatusOr<std::vector<std::string>> ReadTexts(std::string_view sql, Database::Values values);
  // Parses the first column of each row, once other threads may use the database again.
  template <typename Message>
  absl::StatusOr<std::vector<Message>> ReadMessages(std::string_view sql, Database::Values values);
  // Parses the first column of the only row, if there is one.
  template <typename Message>
  absl::StatusOr<std::optional<Message>> ReadMessage(std::string_view sql, Database::Values values);
  // Reads up to `limit` items, or about 2 MiB of them. `sql` must select each item's cursor and its
  // message, for the items after `cursor`.
  template <typename Message>
  absl::StatusOr<ListPage<Message>> ReadPage(std::string_view sql, Database::Values values,
                                             int64_t cursor, int limit);

  // Runs `body` as one transaction.
  absl::Status Write(WriteMode mode, Body body);
  // Runs one statement as an urgent write.
  absl::Status Execute(std::string_view sql, Database::Values values);
  // The same, and returns the first column of each row that the statement returns.
  absl::StatusOr<std::vector<std::string>> ExecuteForTexts(std::string_view sql,
                                                           Database::Values values);

  // Reserves disk space again, in case the disk was full and room has been made since.
  void RefillReserve() const { reserve_.Refill(); }

  // Gives some of the database's unused pages back to the file system. Returns whether any are
  // left.
  absl::StatusOr<bool> ShrinkSome();

  // Makes `target` a copy of the database as it is when the call returns. Other threads may read
  // and write while the copy is made.
  absl::Status CopyTo(Database& target);

 private:
  absl::Mutex mutex_;
  Database& database_;
  DiskReserve reserve_;
};

template <typename Message>
absl::StatusOr<std::vector<Message>> SharedDatabase::ReadMessages(std::string_view sql,
                                                                  Database::Values values) {
  ASSIGN_OR_RETURN(const std::vector<std::string> rows, ReadTexts(sql, values));
  std::vector<Message> messages(rows.size());
  for (size_t row = 0; row < rows.size(); ++row)
    RETURN_IF_ERROR(ParseStored(rows[row], messages[row]));
  return messages;
}

template <typename Message>
absl::StatusOr<std::optional<Message>> SharedDatabase::ReadMessage(std::string_view sql,
                                                                   Database::Values values) {
  ASSIGN_OR_RETURN(std::vector<Message> messages, ReadMessages<Message>(sql, values));
  if (messages.empty()) return std::nullopt;
  return std::move(messages[0]);
}

template <typename Message>
absl::StatusOr<ListPage<Message>> SharedDatabase::ReadPage(std::string_view sql,
                                                           Database::Values values, int64_t cursor,
                                                           int limit) {
  // This is well below the 4 MiB that gRPC clients accept by default.
  constexpr size_t kPageBytes = 2 << 20;
  ListPage<Message> page;
  page.cursor = cursor;
  size_t bytes = 0;
  const absl::Status status = Read(sql, values, [&](const Database::Row& row) {
    page.more = std::ssize(page.items) == limit || bytes > kPageBytes;
    if (page.more) return absl::CancelledError();  // Stops the query.
    page.cursor = row.Integer(0);
    bytes += row.Bytes(1).size();
    return row.Parse(1, page.items.emplace_back());
  });
  if (!page.more) RETURN_IF_ERROR(status);
  return page;
}

}  // namespace lockstep
