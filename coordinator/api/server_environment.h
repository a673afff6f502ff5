#pragma once

#include <string>

#include "common/status.h"
#include "coordinator/api/rendezvous.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/store/file_store.h"

namespace lockstep {

// The cluster's environment in a running coordinator: real files, and random ids.
class ServerEnvironment final : public ClusterEnvironment {
 public:
  // Both arguments must outlive this object.
  ServerEnvironment(FileStore& files, Rendezvous& rendezvous)
      : files_(files), rendezvous_(rendezvous) {}

  std::string NewId() override { return RandomHex(); }

  absl::Status FindInput(const std::string& digest) override {
    return files_.inputs().files().Find(digest).status();
  }

  void EraseInput(const std::string& digest) override { files_.inputs().RemoveIfUnused(digest); }

  absl::Status OpenAttempt(const std::string& id) override {
    RETURN_IF_ERROR(files_.MakeAttemptFolder(id));
    rendezvous_.Open(id);
    return absl::OkStatus();
  }

  void CloseAttempt(const std::string& id) override {
    rendezvous_.Close(id);
    files_.DiscardAttemptFolder(id);
  }

  std::string SharedFolder(const std::string& attempt_id) override {
    return files_.SharedAttemptFolder(attempt_id);
  }

  absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                   const v1::Checkpoint& checkpoint) override {
    return files_.Seal(attempt_id, checkpoint);
  }

  void EraseSealed(const std::string& folder) override { files_.DiscardSealedFolder(folder); }

 private:
  FileStore& files_;
  Rendezvous& rendezvous_;
};

}  // namespace lockstep
