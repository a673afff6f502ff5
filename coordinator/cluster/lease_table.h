#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/store/shared_database.h"
#include "lockstep/v1/record.pb.h"

namespace lockstep {

// The workers that hold a lease, and what is remembered of each name. Not thread-safe.
class Roster {
 public:
  struct Member {
    v1::Worker worker;
    std::string lease;
    absl::Time heard;
    // Numbers its stream. 0 for one that has not come back since the coordinator started.
    int64_t stream = 0;
    bool leaving = false;
    // It has been told to exit, and is no longer listed.
    bool removed = false;
    // Until then, losing it may be the doing of the coordinator's own absence.
    absl::Time excused_until = absl::InfinitePast();
    // The ids of all jobs that have ranks on it, and perhaps of some that had.
    std::set<std::string> jobs = {};
  };

  // `database` must outlive the roster.
  explicit Roster(SharedDatabase& database) : database_(database) {}
  absl::Status Load();

  // By name.
  std::map<std::string, Member>& members() { return members_; }
  Member& Add(Member member);
  void Remove(const Member& member);
  // Null if there is none.
  Member* Named(const std::string& name);
  // Aborted if there is none.
  absl::StatusOr<Member*> Holder(const std::string& lease);

  bool IsDraining(const Member& member) const;
  // With `draining`, `cordoned` and `quarantined_slots`.
  v1::Worker Describe(const Member& member, absl::Time date) const;

  absl::Status Drain(const std::string& name);
  absl::Status Cordon(const std::string& name);
  // Drops all that is remembered of the name.
  absl::Status Forget(const std::string& name);
  bool Remembers(const std::string& name) const { return records_.contains(name); }
  // Counts a fault of a slot. Returns why the slot is quarantined now, or nothing if it is not.
  std::string Strike(const std::string& name, int slot, absl::Time date);
  // The same for a slot whose device gave a wrong result, which stays out until it is let back.
  std::string Condemn(const std::string& name, int slot, absl::Time date);
  // The slot's rank ended well.
  void Acquit(const std::string& name, int slot);

 private:
  absl::Status Store(v1::WorkerRecord record);
  v1::WorkerRecord RecordOf(const std::string& name) const;

  SharedDatabase& database_;
  std::map<std::string, Member> members_;
  std::map<std::string, std::string> names_;  // By lease.
  std::map<std::string, v1::WorkerRecord> records_;
};

}  // namespace lockstep
