#pragma once

#include <atomic>
#include <list>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "worker/local_inputs.h"
#include "worker/outbox.h"
#include "worker/rank_heartbeats.h"
#include "worker/rank_process.h"
#include "worker/rank_server.h"
#include "worker/restore_point.h"
#include "worker/worker_context.h"

namespace lockstep {

// Runs this worker's part of one attempt on a thread of its own. It fetches the inputs, starts the
// ranks, and kills them all if one fails or stalls. When no rank is left, it reports the attempt as
// released.
class Attempt final : private RankServer::Handler {
 public:
  // `context` must outlive the attempt.
  Attempt(const WorkerContext& context, const std::string& lease, v1::Assignment assignment);
  // Abandons the attempt, and waits until its ranks are gone.
  ~Attempt() override;

  // Obeys the `pause` and `stop` of an updated assignment. It does not block.
  void Follow(const v1::Assignment& assignment);
  // Kills the ranks and sends the coordinator no further report. It does not block.
  void Abandon();

 private:
  void Stop();
  void Run();
  absl::Status Execute();
  // Returns the fields of the task that all ranks share, except the files.
  absl::StatusOr<v1::RankTask> PrepareTask();
  // Returns once every worker of the attempt has its files. One may need hours for a corpus that
  // the others have cached, and their ranks' deadlines must not run meanwhile.
  absl::Status AwaitOtherWorkers();
  void Supervise(std::list<RankProcess>& ranks);
  // The folder in which a rank's checkpoint shards wait to be sent to the coordinator.
  Path ShardsFolder(int rank) const;
  v1::Failure ExplainDamage(const v1::Failure& damage) const;
  void TellOfOutage(const absl::Status& outage);
  std::string RankName(int rank) const;

  absl::StatusOr<v1::SendReportResponse> TakeReport(int rank, v1::Report report) override;
  void TakeHeartbeat(const v1::Position& position) override;
  absl::StatusOr<v1::LocalFile> FetchShard(const v1::FetchShardRequest& request) override;

  const WorkerContext& context_;
  const v1::Assignment assignment_;
  const AttemptName name_;
  const Path scratch_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> pauses_ = false;
  std::atomic<bool> has_loaded_ = false;
  std::atomic<bool> has_failed_ = false;
  // When the job's log last told of an outage, in seconds since 1970.
  std::atomic<int64_t> last_outage_ = 0;
  StorageLink link_;
  // These two are set before the ranks start, and dropped after they have ended.
  std::optional<LocalInputs> inputs_;
  std::optional<RestorePoint> restore_point_;
  RankHeartbeats heartbeats_;
  Outbox outbox_;
  std::thread thread_;
};

}  // namespace lockstep
