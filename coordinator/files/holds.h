#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/store/stores.h"

namespace lockstep {

// Keeps inputs and checkpoint folders from being removed while somebody reads them. A hold names
// its files, and ends unless its reader renews it. Holds outlast a restart. Thread-safe.
class Holds {
 public:
  // A hold's id is chosen by its reader, and counts only within the reader's team.
  struct Id {
    std::string team;
    std::string name;
  };

  struct Item {
    // An input's name or a checkpoint's folder.
    std::string name;
    // The checkpoint's id, which is empty for an input.
    std::string checkpoint_id;
  };

  // `database` must outlive this object.
  Holds(SharedDatabase& database, absl::Duration duration)
      : database_(database), duration_(duration) {}

  absl::Duration duration() const { return duration_; }

  // Gives the readers time to find the coordinator again. Call it at the start.
  absl::Status ExtendAll();

  // Holds the folder of a checkpoint. Returns false if the checkpoint was dropped just before.
  absl::StatusOr<bool> TakeCheckpoint(const Id& id, const SavedCheckpoint& checkpoint);

  // Holds what `list` returns. Nothing is removed between the start of `list` and the return.
  absl::Status TakeListed(const Id& id,
                          absl::FunctionRef<absl::StatusOr<std::vector<Item>>()> list);

  // Does nothing to a hold that has ended, or is not taken yet.
  absl::Status Renew(const Id& id);
  absl::Status End(const Id& id);

  // Calls `remove` unless the file is held. No hold can come to name it during the call, provided
  // that the database no longer does.
  absl::Status UnlessHeld(const std::string& name, absl::FunctionRef<void()> remove);

  absl::StatusOr<std::vector<std::string>> HeldFolders();

  // Forgets some items of holds that have ended, and returns them. It returns none when all are
  // forgotten.
  absl::StatusOr<UnusedFiles> ReleaseSome();

 private:
  absl::Status Open(Database& transaction, const Id& id) const;
  int64_t Expiry() const;

  SharedDatabase& database_;
  const absl::Duration duration_;
  absl::Mutex listing_;
};

}  // namespace lockstep
