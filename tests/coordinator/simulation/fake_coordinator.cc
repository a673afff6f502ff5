#include "tests/coordinator/simulation/fake_coordinator.h"

namespace lockstep::simulation {

FakeCoordinator::FakeCoordinator(World& world, Database& database)
    : world_(world), database_(database), stores_(database) {
  files_.has_crashed = [this] {
    if (!has_crashed_ && may_crash_within_calls && world_.MisbehavesOneIn(25)) {
      ++world_.tally["crashes within a call"];
      has_crashed_ = true;
      UpdateWritability();
    }
    return has_crashed_;
  };
  files_.while_unlocked = [this] {
    if (is_serving_ && !has_crashed_ && world_.MisbehavesOneIn(40)) interfere();
  };
}

void FakeCoordinator::Start() {
  has_crashed_ = false;
  UpdateWritability();
  cluster_.emplace(stores_, files_, ClusterOptions{kLease}, ClusterTime{world_.now, world_.now});
  is_serving_ = false;
  Require(cluster_->Recover().ok(), "the coordinator starts");
  is_serving_ = true;
  if (!Survived()) return;
  // The server does this with FileStore::RemoveLeftovers.
  const auto is_unused = [kept = *stores_.FoldersInUse()](const auto& entry) {
    return !kept.contains(entry.first);
  };
  std::erase_if(files_.open, is_unused);
  std::erase_if(files_.sealed, is_unused);
}

void FakeCoordinator::Kill() {
  cluster_.reset();
  on_death();
}

bool FakeCoordinator::Survived() {
  if (has_crashed_) Kill();
  return is_up();
}

void FakeCoordinator::SetDiskFull(bool is_full) {
  is_disk_full_ = is_full;
  UpdateWritability();
}

int64_t FakeCoordinator::DatabaseChanges() {
  int64_t changes = 0;
  const auto read = [&](const Database::Row& row) {
    changes = row.Integer(0);
    return absl::OkStatus();
  };
  database_.Query("SELECT total_changes()", {}, read).IgnoreError();
  return changes;
}

void FakeCoordinator::UpdateWritability() {
  const bool is_writable = !has_crashed_ && !is_disk_full_;
  database_.Script(is_writable ? "PRAGMA query_only = 0" : "PRAGMA query_only = 1").IgnoreError();
}

}  // namespace lockstep::simulation
