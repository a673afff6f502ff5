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

// Runs one assignment on a thread of its own: fetches the inputs, starts the ranks, kills them all
// if one fails or stalls, and reports the attempt released when none is left.
class Attempt final : private RankServer::Handler {
 public:
  // `context` must outlive the attempt.
  Attempt(const WorkerContext& context, const std::string& lease, v1::Assignment assignment);
  // Abandons it, and waits until the ranks are gone.
  ~Attempt() override;

  // Obeys a later form of the assignment, without waiting.
  void Follow(const v1::Assignment& assignment);
  // Kills the ranks and tells the coordinator nothing more, without waiting.
  void Abandon();

 private:
  void Stop();
  void Run();
  absl::Status Execute();
  // The part of the task that all ranks share, with the inputs fetched.
  absl::StatusOr<v1::RankTask> PrepareTask(LocalInputs& inputs);
  void Supervise(std::list<RankProcess>& ranks);
  // Where a rank's shards wait to be sent.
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
