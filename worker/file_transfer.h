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

// Moves one attempt's files between this host and the coordinator, a chunk at a time. A transfer
// that breaks off goes on where it was. Thread-safe.
class FileTransfer {
 public:
  // `context` must outlive the courier. Fetched shards go below `scratch`.
  FileTransfer(const WorkerContext& context, std::string lease, std::string attempt_id,
               Path scratch);

  // They stay as long as `inputs` does.
  absl::StatusOr<std::vector<v1::LocalFile>> FetchInputs(const v1::Assignment& assignment,
                                                         LocalInputs& inputs) {
    return inputs.Collect({&assignment.spec(), 1}, assignment.inputs(), link_);
  }

  // Call before FetchShard.
  absl::StatusOr<v1::Checkpoint> FetchManifest();
  // Returns the place of a shard that has its digest. DataLoss if there is no such file.
  absl::StatusOr<Path> FetchShard(const std::string& digest);
  void DropFetchedShards() const { Remove(scratch_ / "restore"); }

  // Removes the shards' folder once the coordinator has checked them.
  absl::Status SendShards(const v1::Checkpoint& part, const Path& folder);

  // Ends all transfers, now and later.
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
