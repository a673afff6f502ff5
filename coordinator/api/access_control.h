#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "coordinator/store/shared_database.h"
#include "lockstep/v1/admin_service.pb.h"

namespace lockstep {

// What a call needs. Each is given to the roles that it names.
enum class Right : uint8_t {
  kRead,        // Admins, members and viewers.
  kWrite,       // Admins and members.
  kFetch,       // Admins, members and workers.
  kMonitor,     // Admins, and viewers of no team.
  kAdminister,  // Admins.
  kWork,        // Workers.
};

// Whoever makes a call. Where no tokens are asked for, that is a nameless admin.
struct Caller {
  v1::Token token;
  std::string digest = {};
  // Counts as an open call for as long as a copy exists.
  std::shared_ptr<void> call = {};

  const std::string& team() const { return token.team(); }
  bool Sees(const std::string& owner) const { return team().empty() || team() == owner; }
  // For the record of who changed what.
  void Log(std::string_view event, const std::string& key, const std::string& subject) const;
};

// The tokens, and what they let through. Thread-safe.
class Gate {
 public:
  struct Options {
    // Without the first, no tokens are asked for. Each is made if it is missing.
    Path admin_token_file;
    Path worker_token_file;
    // For each token but those of workers. It may save up ten seconds' worth.
    double calls_per_second = 0;
  };

  // `database` must outlive the gate.
  Gate(SharedDatabase& database, Options options)
      : database_(database), options_(std::move(options)) {}
  absl::Status Load();
  // Takes up changed token files. While one cannot be read, its earlier token stays.
  void Reload();

  bool asks_for_tokens() const { return !options_.admin_token_file.empty(); }

  // Unauthenticated, PermissionDenied or ResourceExhausted, with what to do about it.
  absl::StatusOr<Caller> Admit(std::string_view secret, Right right);
  // For a call that lasts: Unauthenticated once its token has ended.
  absl::Status Recheck(const Caller& caller);

  absl::StatusOr<v1::Token> Create(const v1::CreateTokenRequest& request);
  // By name.
  std::vector<v1::Token> List();
  absl::Status Revoke(const std::string& name);

 private:
  struct Entry {
    v1::Token token;
    bool is_from_file = false;
    // When its allowance of calls will be whole again.
    absl::Time rested = absl::InfinitePast();
    std::shared_ptr<void> calls = std::make_shared<char>();
  };

  absl::Status ReadFiles();
  absl::StatusOr<Entry*> Find(const std::string& digest);
  absl::Status Spend(Entry& entry) const;
  std::map<std::string, Entry>::iterator Named(const std::string& name);

  SharedDatabase& database_;
  const Options options_;
  // Taken first, and held while the database changes, so that no call waits for the disk.
  absl::Mutex changing_;
  absl::Mutex mutex_;
  std::map<std::string, Entry> entries_;  // By the secret's digest.
};

}  // namespace lockstep
