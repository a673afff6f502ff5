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

// What a call needs of its token. The comments name the roles that have each permission.
enum class Permission : uint8_t {
  kRead,        // Admins, members and viewers.
  kWrite,       // Admins and members.
  kFetch,       // Admins, members and workers.
  kMonitor,     // Admins, and viewers of no team.
  kAdminister,  // Admins.
  kWork,        // Workers.
};

// Whoever makes a call. If the coordinator asks for no tokens, every caller is a nameless admin.
struct Caller {
  v1::Token token;
  // The digest of the token's secret.
  std::string digest = {};
  // The call counts towards the token's limit of open calls for as long as a copy of this exists.
  std::shared_ptr<void> call = {};

  // Empty for a token that is not limited to one team.
  const std::string& team() const { return token.team(); }
  bool MaySee(const std::string& owning_team) const {
    return team().empty() || team() == owning_team;
  }
  // Logs that this caller caused `event`. `key` says what `subject` is, such as "job".
  void Log(std::string_view event, const std::string& key, const std::string& subject) const;
};

// Keeps the tokens, checks each call's token and permission, and limits each token's rate of calls.
// Thread-safe.
class AccessControl {
 public:
  struct Options {
    // Without an admin's token file, no tokens are asked for. A missing file is created.
    Path admin_token_file;
    Path worker_token_file;
    // The limit for each token that is not a worker's. A token may save up ten seconds' worth.
    double calls_per_second = 0;
  };

  // `database` must outlive this object.
  AccessControl(SharedDatabase& database, Options options)
      : database_(database), options_(std::move(options)) {}
  // Reads the stored tokens and the token files. Call it before any other method.
  absl::Status Load();
  // Reads the token files again. While one cannot be read, its earlier token stays valid.
  void Reload();

  bool asks_for_tokens() const { return !options_.admin_token_file.empty(); }

  // Returns Unauthenticated for a missing, unknown or expired token, PermissionDenied for the wrong
  // role, and ResourceExhausted for too many calls.
  absl::StatusOr<Caller> Authorize(std::string_view secret, Permission permission);
  // For a call that lasts: returns Unauthenticated once its token has expired or was revoked.
  absl::Status Recheck(const Caller& caller);

  // The result is the only place where the new token's secret appears.
  absl::StatusOr<v1::Token> Create(const v1::CreateTokenRequest& request);
  // Returns all tokens, by name.
  std::vector<v1::Token> List();
  absl::Status Revoke(const std::string& name);

 private:
  struct Entry {
    v1::Token token;
    bool is_from_file = false;
    // The time at which the token's allowance of calls will be full again.
    absl::Time refill_time = absl::InfinitePast();
    // Each open call holds a copy, so its use count is their number.
    std::shared_ptr<void> calls = std::make_shared<char>();
  };

  absl::Status ReadFiles();
  absl::StatusOr<Entry*> Find(const std::string& digest);
  absl::Status CountCall(Entry& entry) const;
  std::map<std::string, Entry>::iterator FindByName(const std::string& name);

  SharedDatabase& database_;
  const Options options_;
  // Create and Revoke hold this while they write to the database. They take `mutex_` after it and
  // only briefly, so that no other call waits for the disk.
  absl::Mutex changing_;
  absl::Mutex mutex_;
  std::map<std::string, Entry> entries_;  // By the digest of the secret.
};

}  // namespace lockstep
