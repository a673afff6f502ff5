#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// All that the cluster's decisions touch outside the job database.
class Premises {
 public:
  virtual ~Premises() = default;

  // 16 hexadecimal digits that were not used before.
  virtual std::string NewId() = 0;

  // NotFound if the input was not uploaded.
  virtual absl::Status FindInput(const std::string& digest) = 0;
  virtual void EraseInput(const std::string& digest) = 0;

  // Gives an attempt its rendezvous and a place for shards, or finds the place again.
  virtual absl::Status OpenAttempt(const std::string& id) = 0;
  // Takes both away, with the shards that were not sealed. Nothing can be written there afterwards.
  virtual void CloseAttempt(const std::string& id) = 0;
  // That place, if ranks write to it themselves; else empty.
  virtual std::string SharedFolder(const std::string& attempt_id) = 0;

  // Moves a checkpoint's shards out of the attempt's reach, durably, and returns their folder.
  // Repeating it is harmless.
  virtual absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                           const v1::Checkpoint& checkpoint) = 0;
  virtual void EraseSealed(const std::string& folder) = 0;
};

}  // namespace lockstep
