#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "coordinator/store/database.h"
#include "coordinator/store/disk_reserve.h"

namespace lockstep {

// Lets threads take turns at the job database. Each write is atomic, and durable unless it is lazy.
class SharedDatabase {
 public:
  using Body = absl::FunctionRef<absl::Status()>;

  // `database` must outlive this object. Only a Body may use it directly.
  SharedDatabase(Database& database, Reserve reserve)
      : database_(database), reserve_(std::move(reserve)) {}

  absl::Status Read(std::string_view sql, Database::Values values,
                    absl::FunctionRef<absl::Status(const Database::Row&)> on_row);
  // The first column of each row.
  absl::StatusOr<std::vector<std::string>> Texts(std::string_view sql, Database::Values values);
  template <typename Message>
  absl::StatusOr<std::vector<Message>> Messages(std::string_view sql, Database::Values values) {
    std::vector<Message> messages;
    const absl::Status status = Read(sql, values, [&](const Database::Row& row) {
      return row.Parse(0, messages.emplace_back());
    });
    if (!status.ok()) return status;
    return messages;
  }

  absl::Status Write(Body body);
  // Outlasts the end of this process at once, but the end of its host only with the next Write.
  absl::Status WriteLazily(Body body);
  // Runs `body` again with the reserve if the disk is full.
  absl::Status WriteUrgently(Body body);
  // The same for one statement.
  absl::Status Execute(std::string_view sql, Database::Values values);
  // Gives the reserve the room that was made since the disk was full.
  void Replenish() const { reserve_.Take(); }

  // Makes `target` what this database is at the call's end. Others get their turns meanwhile.
  absl::Status CopyTo(Database& target);

 private:
  absl::Mutex mutex_;
  Database& database_;
  Reserve reserve_;
};

}  // namespace lockstep
