#pragma once

#include <atomic>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "common/io/digest_store.h"
#include "coordinator/store/shared_database.h"

namespace lockstep {

// The uploaded files, whose they are, and how long they must stay. Thread-safe.
//
// A client uploads a file, or learns that it need not, some time before its job names the file. For
// that time the store promises to keep it. A promise ends with the job's creation, or with the
// grace.
class InputStore {
 public:
  // While one exists, no stored file is removed.
  class Hold {
   public:
    explicit Hold(InputStore& store);
    Hold(const Hold&) = delete;
    ~Hold() { --store_.holds_; }

   private:
    InputStore& store_;
  };

  // `folder` must exist, and `database` outlive the store.
  InputStore(Path folder, SharedDatabase& database, absl::Duration grace)
      : files_(std::move(folder)), database_(database), grace_(grace) {}

  const DigestStore& files() const { return files_; }
  bool is_held() const { return holds_ > 0; }

  // Promises a team the file if `provide`, which may store it, returns OK.
  absl::Status Promise(const std::string& team, const std::string& digest,
                       absl::FunctionRef<absl::Status()> provide);
  void Redeem(const std::string& team, const std::string& digest);

  // NotFound unless the team has a promise of the file, or a job with it as an input or a shard.
  absl::Status CheckOwner(const std::string& team, const std::string& digest);

  // Those that are neither promised, nor named by any job but these.
  absl::StatusOr<std::vector<DigestStore::Stored>> Unwanted(const std::set<std::string>& jobs);
  // Does nothing to a file that is still wanted.
  void Discard(const std::string& digest);
  absl::Status ForgetLapsedPromises();

 private:
  absl::StatusOr<bool> IsWanted(const std::string& digest, const std::set<std::string>& but_by);
  int64_t OldestValid() const;

  const DigestStore files_;
  SharedDatabase& database_;
  const absl::Duration grace_;
  std::atomic<int> holds_ = 0;
  absl::Mutex mutex_;
  std::multiset<std::string> arriving_;
};

}  // namespace lockstep
