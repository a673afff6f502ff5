#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/coordinator_link.h"
#include "worker/local_inputs.h"
#include "worker/worker_context.h"

namespace lockstep {

// Moves one attempt's inputs and checkpoint shards between this host and the coordinator, a chunk
// at a time. An interrupted transfer continues where it stopped. Thread-safe.
class FileTransfer {
 public:
  // `context` must outlive this object. Fetched shards are stored below `scratch`.
  FileTransfer(const WorkerContext& context, std::string lease, std::string attempt_id,
               Path scratch);

  // Brings the assignment's inputs to this host. The files stay for as long as `inputs` lives.
  absl::StatusOr<std::vector<v1::LocalFile>> FetchInputs(const v1::Assignment& assignment,
                                                         LocalInputs& inputs) {
    return inputs.Collect({&assignment.spec(), 1}, assignment.inputs(), link_);
  }

  // Returns the manifest of the checkpoint from which the attempt starts. Call it before
  // FetchShard.
  absl::StatusOr<v1::Checkpoint> FetchManifest();
  // Returns the path of a shard on this host, after checking its digest. Each shard is fetched only
  // once, however many ranks ask. Returns DataLoss if the shard is missing or damaged.
  absl::StatusOr<Path> FetchShard(const std::string& digest);
  void DropFetchedShards() const { Remove(scratch_ / "restore"); }

  // Uploads the shards of `part` from `folder`, and removes the folder once the coordinator has
  // verified them.
  absl::Status SendShards(const v1::Checkpoint& part, const Path& folder);

  // Cancels the transfers that are under way, and all later ones.
  void Stop() { link_.Close(); }

 private:
  struct Fetch {
    absl::Mutex mutex;
    std::optional<absl::StatusOr<Path>> result;
  };

  absl::StatusOr<Path> FetchShardOnce(const std::string& digest);
  absl::Status SendShard(int step, const std::string& digest, const File& file);

  const WorkerContext& context_;
  const std::string lease_;
  const std::string attempt_id_;
  const Path scratch_;
  v1::WorkerService::Stub stub_;
  CoordinatorLink link_;
  v1::RestorePoint restore_;
  absl::Mutex mutex_;
  std::map<std::string, Fetch> fetches_;
};

}  // namespace lockstep
