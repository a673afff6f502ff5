#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// All that the cluster does outside the database: drawing ids, handling files, and opening the
// rendezvous in which an attempt's ranks meet. The server implements it with real files, and the
// simulation in memory.
class ClusterEnvironment {
 public:
  virtual ~ClusterEnvironment() = default;

  // Returns 16 hexadecimal digits that were not returned before.
  virtual std::string NewId() = 0;

  // Runs `work` while other threads may use the cluster. All work that grows with a job goes
  // through here. It must not touch the ClusterState, of which anything may have changed
  // afterwards.
  virtual void WithoutLock(absl::FunctionRef<void()> work) = 0;

  // Gives an attempt its rendezvous and a folder for its shards. The folder may exist already.
  virtual absl::Status OpenAttempt(const std::string& id) = 0;
  // Removes both, with the shards that were not sealed. The attempt can write nothing afterwards.
  virtual void CloseAttempt(const std::string& id) = 0;
  // Returns the attempt's folder if ranks write to it directly, and "" if they send their shards to
  // the coordinator.
  virtual std::string SharedFolder(const std::string& attempt_id) = 0;

  // Durably moves a checkpoint's shards to a folder in which the attempt cannot change them, and
  // returns that folder. Sealing a checkpoint again is harmless. Call it without the lock.
  virtual absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                           const v1::Checkpoint& checkpoint) = 0;
  virtual void EraseSealed(const std::string& folder) = 0;
};

}  // namespace lockstep
