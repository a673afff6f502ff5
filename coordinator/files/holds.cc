#include "coordinator/files/holds.h"

#include "absl/time/clock.h"
#include "common/status.h"
#include "coordinator/store/row_writes.h"

namespace lockstep {
namespace {

std::string KeyOfHold(const Holds::Id& id) { return absl::StrCat(id.team, "/", id.name); }

int64_t MicrosNow() { return absl::ToUnixMicros(absl::Now()); }

}  // namespace

int64_t Holds::Expiry() const { return absl::ToUnixMicros(absl::Now() + duration_); }

absl::Status Holds::ExtendAll() {
  return database_.Execute("UPDATE holds SET expires = ? WHERE expires > 0", {Expiry()});
}

absl::Status Holds::Open(Database& transaction, const Id& id) const {
  constexpr size_t kMostBytes = 128;
  if (id.name.size() > kMostBytes) return BadInput("hold is longer than ", kMostBytes, " bytes");
  return transaction.Execute(
      "INSERT INTO holds VALUES (?1, ?2) ON CONFLICT DO UPDATE SET expires = ?2",
      {KeyOfHold(id), Expiry()});
}

absl::StatusOr<bool> Holds::TakeCheckpoint(const Id& id, const SavedCheckpoint& checkpoint) {
  // A checkpoint of schema version 1 has no folder, and is never dropped while its job exists.
  if (checkpoint.folder.empty()) return true;
  bool exists = false;
  RETURN_IF_ERROR(database_.Write(SharedDatabase::WriteMode::kUrgent, [&](Database& transaction) {
    ASSIGN_OR_RETURN(
        const auto rows,
        transaction.QueryTexts("SELECT 1 FROM checkpoints WHERE folder = ?", {checkpoint.folder}));
    exists = !rows.empty();
    if (!exists) return absl::OkStatus();
    RETURN_IF_ERROR(Open(transaction, id));
    return transaction.Execute(
        "INSERT OR IGNORE INTO held VALUES (?, ?, ?, ?)",
        {KeyOfHold(id), checkpoint.folder, checkpoint.manifest.id(), id.team});
  }));
  return exists;
}

absl::Status Holds::TakeListed(const Id& id,
                               absl::FunctionRef<absl::StatusOr<std::vector<Item>>()> list) {
  const absl::MutexLock lock(listing_);
  ASSIGN_OR_RETURN(const std::vector<Item> items, list());
  RowWrites writes;
  for (const Item& item : items) {
    writes.Add(0, [&](Database& transaction) {
      return transaction.Execute("INSERT OR IGNORE INTO held VALUES (?, ?, NULLIF(?, ''), ?)",
                                 {KeyOfHold(id), item.name, item.checkpoint_id, id.team});
    });
  }
  for (const std::vector<RowWrites::Write>& some : writes.transactions()) {
    RETURN_IF_ERROR(database_.Write(SharedDatabase::WriteMode::kUrgent, [&](Database& transaction) {
      RETURN_IF_ERROR(Open(transaction, id));
      for (const RowWrites::Write& write : some) RETURN_IF_ERROR(write(transaction));
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status Holds::Renew(const Id& id) {
  return database_.Execute("UPDATE holds SET expires = ? WHERE id = ? AND expires >= ?",
                           {Expiry(), KeyOfHold(id), MicrosNow()});
}

absl::Status Holds::End(const Id& id) {
  return database_.Execute("UPDATE holds SET expires = 0 WHERE id = ?", {KeyOfHold(id)});
}

absl::Status Holds::UnlessHeld(const std::string& name, absl::FunctionRef<void()> remove) {
  const absl::MutexLock lock(listing_);
  ASSIGN_OR_RETURN(const auto rows,
                   database_.ReadTexts("SELECT 1 FROM held WHERE name = ? LIMIT 1", {name}));
  if (rows.empty()) remove();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Holds::HeldFolders() {
  return database_.ReadTexts("SELECT name FROM held WHERE checkpoint IS NOT NULL", {});
}

absl::StatusOr<UnusedFiles> Holds::ReleaseSome() {
  UnusedFiles released;
  const int64_t now = MicrosNow();
  ASSIGN_OR_RETURN(const auto ended,
                   database_.ReadTexts("SELECT 1 FROM holds WHERE expires < ? LIMIT 1", {now}));
  if (ended.empty()) return released;
  RETURN_IF_ERROR(database_.Write(SharedDatabase::WriteMode::kUrgent, [&](Database& transaction) {
    released = {};
    RETURN_IF_ERROR(transaction.Query(
        "DELETE FROM held WHERE rowid IN (SELECT held.rowid FROM holds CROSS JOIN held"
        " ON hold = id WHERE expires < ? LIMIT 250) RETURNING name, checkpoint IS NULL",
        {now}, [&](const Database::Row& row) {
          (row.Integer(1) != 0 ? released.input_names : released.sealed_folders)
              .emplace_back(row.Bytes(0));
          return absl::OkStatus();
        }));
    return transaction.Execute(
        "DELETE FROM holds WHERE expires < ? AND NOT EXISTS (SELECT 1 FROM held WHERE hold = id)",
        {now});
  }));
  return released;
}

}  // namespace lockstep
