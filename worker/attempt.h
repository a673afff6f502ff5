#pragma once

#include <atomic>
#include <list>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "worker/courier.h"
#include "worker/outbox.h"
#include "worker/pulses.h"
#include "worker/rank_process.h"
#include "worker/rank_server.h"
#include "worker/site.h"

namespace lockstep {

// Runs one assignment on a thread of its own: fetches the inputs, starts the ranks, kills them all
// if one fails or stalls, and reports the attempt released when none is left.
class Attempt final : private RankServer::Handler {
 public:
  // `site` must outlive the attempt.
  Attempt(const Site& site, const std::string& lease, v1::Assignment assignment);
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
  absl::StatusOr<v1::RankTask> PrepareTask(Supplies& supplies);
  void Supervise(std::list<RankProcess>& ranks);
  // Where a rank's shards wait to be sent.
  Path ShardsFolder(int rank) const;
  std::string RankName(int rank) const;

  absl::StatusOr<v1::SendReportResponse> TakeReport(int rank, v1::Report report) override;
  void TakePulse(const v1::Position& position) override;
  absl::StatusOr<v1::LocalFile> FetchShard(const std::string& digest) override;

  const Site& site_;
  const v1::Assignment assignment_;
  const Path scratch_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> pauses_ = false;
  std::atomic<bool> has_loaded_ = false;
  std::atomic<bool> has_failed_ = false;
  Courier courier_;
  Pulses pulses_;
  Outbox outbox_;
  std::thread thread_;
};

}  // namespace lockstep
