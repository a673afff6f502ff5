#pragma once

#include <atomic>
#include <list>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "worker/file_transfer.h"
#include "worker/outbox.h"
#include "worker/rank_heartbeats.h"
#include "worker/rank_process.h"
#include "worker/rank_server.h"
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
  // Fetches the job's files into `inputs`, and returns the fields of the task that all ranks share.
  absl::StatusOr<v1::RankTask> PrepareTask(LocalInputs& inputs);
  void Supervise(std::list<RankProcess>& ranks);
  // The folder in which a rank's checkpoint shards wait to be sent to the coordinator.
  Path ShardsFolder(int rank) const;
  std::string RankName(int rank) const;

  absl::StatusOr<v1::SendReportResponse> TakeReport(int rank, v1::Report report) override;
  void TakeHeartbeat(const v1::Position& position) override;
  absl::StatusOr<v1::LocalFile> FetchShard(const std::string& digest) override;

  const WorkerContext& context_;
  const v1::Assignment assignment_;
  const Path scratch_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> pauses_ = false;
  std::atomic<bool> has_loaded_ = false;
  std::atomic<bool> has_failed_ = false;
  FileTransfer transfer_;
  RankHeartbeats heartbeats_;
  Outbox outbox_;
  std::thread thread_;
};

}  // namespace lockstep
