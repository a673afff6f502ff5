#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "lockstep/v1/rank.pb.h"
#include "lockstep/v1/worker_service.pb.h"
#include "worker/outbox.h"
#include "worker/rank_process.h"
#include "worker/site.h"

namespace lockstep {

// Runs one assignment on a thread of its own: fetches the inputs, starts the ranks, kills them all
// if one fails, and reports the attempt released when none is left.
class Attempt {
 public:
  // `site` must outlive the attempt. `on_lost` is called if the coordinator cannot be told.
  Attempt(const Site& site, const std::string& lease, v1::Assignment assignment,
          std::function<void(const absl::Status&)> on_lost);
  // Stops, and waits until the ranks are gone.
  ~Attempt();

  // Kills the ranks, without waiting.
  void Stop() { stopped_ = true; }

 private:
  void Run(const v1::ReportAttemptRequest& envelope,
           std::function<void(const absl::Status&)> on_lost);
  absl::Status Execute(Outbox& outbox);
  // The part of the task that all ranks share, with the inputs fetched.
  absl::StatusOr<v1::RankTask> PrepareTask();
  void Supervise(std::list<RankProcess>& ranks, Outbox& outbox);
  std::string RankName(int rank) const;

  const Site& site_;
  const v1::Assignment assignment_;
  const Path scratch_;
  std::atomic<bool> stopped_;
  std::thread thread_;
};

}  // namespace lockstep
