#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/access.h"
#include "display/report.h"
#include "lockstep/v1/admin_service.pb.h"
#include "lockstep/v1/job_service.pb.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// The client's calls to a coordinator. A method that lists fetches all pages. Once the coordinator
// has answered, calls are retried for a minute while it is unreachable. An Unavailable error names
// its address.
class Connection final : public ReportSource {
 public:
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const Access& access);
  ~Connection() override;

  // Uploads the files that the coordinator lacks, and adds them all to the request's inputs.
  absl::Status Upload(std::span<const v1::LocalFile> files, v1::CreateJobRequest& request);
  absl::StatusOr<v1::Plan> Plan(const v1::CreateJobRequest& job, bool estimate);
  absl::StatusOr<v1::Job> Create(v1::CreateJobRequest request);
  absl::StatusOr<v1::Job> Resume(v1::ResumeJobRequest request);
  absl::StatusOr<v1::Job> Fork(v1::ForkJobRequest request);
  absl::StatusOr<v1::Job> Get(const std::string& id);
  absl::StatusOr<v1::Job> Cancel(const std::string& id);
  absl::Status Delete(const std::string& id);

  // Calls `on_change` with each state of the job until the job is final, and returns that last
  // state. Returns Cancelled as soon as `interrupted`, which is called on another thread, returns
  // true.
  absl::StatusOr<v1::Job> Watch(const std::string& id,
                                const std::function<void(const v1::Job&)>& on_change,
                                const std::function<bool()>& interrupted);

  absl::StatusOr<v1::ListJobsResponse> Jobs(const v1::ListJobsRequest& filter);
  absl::StatusOr<v1::ListWorkersResponse> Workers();
  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& id,
                                                  const std::string& run) override;
  // Returns the lines after `token`. Pass an empty token at first, and then the last result's
  // `follow_token`.
  absl::StatusOr<v1::ListLogsResponse> Logs(const std::string& id, const std::string& token);
  absl::StatusOr<v1::ListEventsResponse> Events(const std::string& id);
  absl::StatusOr<v1::ListCheckpointsResponse> Checkpoints(const std::string& id,
                                                          const std::string& run);
  absl::StatusOr<v1::Checkpoint> Checkpoint(const std::string& id, const std::string& run,
                                            std::optional<int> step, const std::string& hold);

  // Tries only once. It may be called from any thread.
  absl::StatusOr<v1::Hold> RenewHold(const std::string& id, bool ends);

  absl::StatusOr<v1::Worker> Drain(const std::string& worker);
  absl::StatusOr<v1::Worker> Cordon(const std::string& worker);
  absl::StatusOr<v1::Worker> Uncordon(const std::string& worker);
  absl::Status RemoveWorker(const std::string& worker);

  absl::StatusOr<v1::ClusterFacts> Cluster();
  absl::StatusOr<v1::Token> CreateToken(const v1::CreateTokenRequest& request);
  absl::StatusOr<v1::ListTokensResponse> Tokens();
  absl::Status RevokeToken(const std::string& name);
  absl::StatusOr<v1::ListTeamsResponse> Teams();
  absl::StatusOr<v1::Team> SetTeam(const v1::Team& team);
  absl::StatusOr<v1::CollectGarbageResponse> CollectGarbage(
      const v1::CollectGarbageRequest& request);
  // Passes each message of the backup to `take`, whose error ends the call. If the coordinator
  // restarts meanwhile, the messages start again with a new snapshot of the database.
  absl::Status Backup(const std::string& hold,
                      absl::FunctionRef<absl::Status(const v1::BackupResponse&)> take);

  absl::StatusOr<v1::MemoryProfile> Memory(const std::string& id, const std::string& run,
                                           int stage) override;

  absl::StatusOr<v1::Distances> Distances(const std::string& id, const std::string& run,
                                          bool of_twins) override;

  absl::StatusOr<v1::Timeline> Timeline(const std::string& id, const std::string& run, int rank);

  // Passes a stored file's bytes to `sink`. Returns DataLoss, after the last bytes, if they do not
  // have the digest, and also if the file is gone.
  absl::Status Download(const v1::LocateFileRequest& source, ByteSink sink);

 private:
  class Stubs;

  explicit Connection(std::unique_ptr<Stubs> stubs);
  std::unique_ptr<Stubs> stubs_;
};

}  // namespace lockstep
