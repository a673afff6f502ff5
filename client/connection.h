#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "lockstep/v1/job_service.pb.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// The client's calls to a coordinator. Lists are followed through all their pages. An Unavailable
// error names the address.
class Connection {
 public:
  explicit Connection(std::string address);
  ~Connection();

  // Uploads the files that the coordinator lacks, and creates the job.
  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec, std::span<const v1::LocalFile> files,
                                 const std::string& worker);
  absl::StatusOr<v1::Job> Resume(v1::ResumeJobRequest request);
  absl::StatusOr<v1::Job> Get(const std::string& id);
  absl::StatusOr<v1::Job> Cancel(const std::string& id);
  absl::Status Delete(const std::string& id);

  // Calls `on_change` until the job is final, and returns it. Rides out a minute without a
  // coordinator. Cancelled as soon as `interrupted`, which is called on another thread, returns
  // true.
  absl::StatusOr<v1::Job> Watch(const std::string& id,
                                const std::function<void(const v1::Job&)>& on_change,
                                const std::function<bool()>& interrupted);

  absl::StatusOr<v1::ListJobsResponse> Jobs();
  absl::StatusOr<v1::ListWorkersResponse> Workers();
  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& id, const std::string& run);
  // The lines after `token`, which is empty at first and then the result's `follow_token`.
  absl::StatusOr<v1::ListLogsResponse> Logs(const std::string& id, const std::string& token);
  absl::StatusOr<v1::ListEventsResponse> Events(const std::string& id);
  absl::StatusOr<v1::ListCheckpointsResponse> Checkpoints(const std::string& id,
                                                          const std::string& run);
  absl::StatusOr<v1::Checkpoint> Checkpoint(const std::string& id, const std::string& run,
                                            std::optional<int> step);
  absl::StatusOr<v1::Worker> Drain(const std::string& worker);
  absl::StatusOr<v1::Worker> Uncordon(const std::string& worker);

  absl::StatusOr<v1::MemoryProfile> Memory(const std::string& id, const std::string& run,
                                           int stage);

  absl::StatusOr<v1::Distances> Distances(const std::string& id, const std::string& run,
                                          bool of_twins);

  // Passes a stored file's bytes to `sink`; DataLoss after the last if they lack the digest.
  absl::Status Download(const std::string& digest, ByteSink sink,
                        const std::string& checkpoint_id = "");

 private:
  class Stubs;
  std::unique_ptr<Stubs> stubs_;
};

}  // namespace lockstep
