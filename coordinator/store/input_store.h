#pragma once

#include <atomic>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/io/digest_store.h"
#include "coordinator/store/shared_database.h"

namespace lockstep {

// Stores the uploaded files, and knows which teams may use each and how long it must stay.
// Thread-safe.
//
// A client uploads a file, or learns that the file is there already, some time before it submits
// the job that names it. A reservation keeps the file from being removed in between. It ends when
// the job is created, or when the grace period is over. Reservations are the rows of the table
// `promises`.
class InputStore {
 public:
  // While one of these exists, neither inputs nor shards are removed. A backup holds one.
  class RemovalPause {
   public:
    explicit RemovalPause(InputStore& store);
    RemovalPause(const RemovalPause&) = delete;
    ~RemovalPause() { --store_.pauses_; }

   private:
    InputStore& store_;
  };

  // `folder` must exist, and `database` must outlive the store.
  InputStore(Path folder, SharedDatabase& database, absl::Duration grace)
      : files_(std::move(folder)), database_(database), grace_(grace) {}

  const DigestStore& files() const { return files_; }
  bool is_removal_paused() const { return pauses_ > 0; }

  // Calls `provide`, which stores the file or checks that it is there, and reserves the file for
  // the team if that succeeds. The file is safe from removal during the call too.
  absl::Status Reserve(const std::string& team, const std::string& digest,
                       absl::FunctionRef<absl::Status()> provide);
  // Ends one of the team's reservations of a file that a stored job has come to name.
  void EndReservation(const std::string& team, const std::string& digest);
  absl::Status DropExpiredReservations();

  // Returns NotFound unless the team has reserved the file, or has a job with the file among its
  // inputs or shards.
  absl::Status CheckOwner(const std::string& team, const std::string& digest);

  // Lists the files that would be neither reserved nor named by a job if `doomed_jobs` were
  // deleted.
  absl::StatusOr<std::vector<DigestStore::Stored>> ListUnused(
      const std::set<std::string>& doomed_jobs);
  // Removes a file, unless it is reserved, a job names it, or removal is paused.
  void RemoveIfUnused(const std::string& digest);

 private:
  absl::StatusOr<bool> IsUsed(const std::string& digest, const std::set<std::string>& doomed_jobs);
  // Reservations made before this time, in microseconds since 1970, have expired.
  int64_t ExpiryLimit() const;

  const DigestStore files_;
  SharedDatabase& database_;
  const absl::Duration grace_;
  std::atomic<int> pauses_ = 0;
  absl::Mutex mutex_;
  // The digests for which a call of Reserve is under way.
  std::multiset<std::string> arriving_;
};

}  // namespace lockstep
