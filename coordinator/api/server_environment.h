#pragma once

#include <functional>
#include <string>

#include "common/status.h"
#include "coordinator/api/rendezvous.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/files/janitor.h"

namespace lockstep {

// The cluster's environment in a running coordinator: real files, and random ids.
class ServerEnvironment final : public ClusterEnvironment {
 public:
  // What the references name must outlive the environment.
  struct Parts {
    FileStore& files;
    Janitor& janitor;
    Rendezvous& rendezvous;
  };
  using Unlocker = std::function<void(absl::FunctionRef<void()>)>;

  ServerEnvironment(Parts parts, Unlocker without_lock)
      : parts_(parts), without_lock_(std::move(without_lock)) {}

  std::string NewId() override { return RandomHex(); }

  void WithoutLock(absl::FunctionRef<void()> work) override { without_lock_(work); }

  absl::Status OpenAttempt(const std::string& id) override {
    RETURN_IF_ERROR(parts_.janitor.OpenAttempt(id));
    parts_.rendezvous.Open(id);
    return absl::OkStatus();
  }

  void CloseAttempt(const std::string& id) override {
    parts_.rendezvous.Close(id);
    parts_.janitor.CloseAttempt(id);
  }

  std::string SharedFolder(const std::string& attempt_id) override {
    return parts_.files.folders().SharedAttemptFolder(attempt_id);
  }

  absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                   const v1::Checkpoint& checkpoint) override {
    return parts_.files.Seal(attempt_id, checkpoint);
  }

  void EraseSealed(const std::string& folder) override { parts_.janitor.DiscardFolder(folder); }

 private:
  const Parts parts_;
  const Unlocker without_lock_;
};

}  // namespace lockstep
