#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "coordinator/api/rendezvous.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/store/input_store.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// The coordinator's files. Thread-safe.
//
// Shards lie under one root: an open attempt's as ATTEMPT/STEP/DIGEST, and a sealed checkpoint's as
// ATTEMPT.STEP/DIGEST. No two checkpoints share a file, so damage to one spares the others.
class Storage final : public Premises {
 public:
  struct Options {
    Path state;
    // By default `shards` in the state folder.
    Path root;
    // Whether every worker has the root under the same path.
    bool is_shared = false;
    absl::Duration upload_grace;
  };

  // `database` and `rendezvous` must outlive the storage. FailedPrecondition if the storage of any
  // of the sealed `folders` is not there, as all of its checkpoints would be taken for damaged.
  static absl::StatusOr<std::unique_ptr<Storage>> Open(Options options,
                                                       const std::set<std::string>& folders,
                                                       SharedDatabase& database,
                                                       Rendezvous& rendezvous);

  InputStore& inputs() { return inputs_; }
  // For files that need not outlast the coordinator.
  Path scratch() const { return options_.state / "scratch"; }
  // The least on its disks.
  int64_t FreeBytes() const;

  // Removes what a crash left: all but these sealed folders and open attempts.
  void Sweep(const std::set<std::string>& kept) const;

  // ResourceExhausted unless a file can grow by `bytes` and still leave room for the job database.
  static absl::Status CheckRoom(const Path& file, size_t bytes);

  absl::Status WriteShard(const v1::WriteShardRequest& request) const;
  // Makes a shard in a folder that Seal returned an input too.
  absl::Status CopyToInputs(const std::string& folder, const std::string& digest) const;
  // Of a folder that Seal returned, even if the root has moved since.
  Path Locate(const std::string& folder) const;
  // The same if ranks can read it themselves; else empty.
  std::string LocateShared(const std::string& folder) const;

  std::string NewId() override { return RandomHex(); }
  absl::Status FindInput(const std::string& digest) override;
  void EraseInput(const std::string& digest) override { inputs_.Discard(digest); }
  absl::Status OpenAttempt(const std::string& id) override;
  void CloseAttempt(const std::string& id) override;
  std::string SharedFolder(const std::string& attempt_id) override;
  absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                   const v1::Checkpoint& checkpoint) override;
  void EraseSealed(const std::string& folder) override { trash_.push_back(Locate(folder)); }
  // What EraseSealed and CloseAttempt have discarded. The caller removes it, which may take long.
  // These three must not be called at the same time.
  std::vector<Path> TakeTrash() {
    return inputs_.is_held() ? std::vector<Path>() : std::exchange(trash_, {});
  }

 private:
  Storage(Options options, SharedDatabase& database, Rendezvous& rendezvous)
      : options_(std::move(options)),
        inputs_(options_.state / "files", database, options_.upload_grace),
        rendezvous_(rendezvous) {}

  // Relative to the state folder if it lies within, so that the state folder can be moved.
  std::string Portable(const Path& path) const;

  const Options options_;
  InputStore inputs_;
  Rendezvous& rendezvous_;
  std::vector<Path> trash_;
};

}  // namespace lockstep
