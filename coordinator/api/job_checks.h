#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/api/state_streams.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// Hands the jobs of PlanJob calls to workers, which load the model to check and price it, and
// collects their answers. A check takes no slot and is not stored. Thread-safe.
class JobChecks {
 public:
  // `streams` must outlive this object. It is told when a worker's checks change.
  explicit JobChecks(StateStreams& streams) : streams_(streams) {}

  // Gives the check to the least busy of `workers` that can do it, and waits for the answer while
  // `should_wait(worker)` is true. Returns ResourceExhausted if all of them are busy with other
  // checks. The other errors are those that PlanJob documents.
  absl::StatusOr<v1::Plan> Run(v1::Check check, std::span<const v1::Worker> workers,
                               absl::FunctionRef<bool(const std::string&)> should_wait);

  // Adds a worker's pending checks to what its stream sends.
  void ListFor(const std::string& worker, v1::RegisterResponse& response);
  // An answer that nobody waits for is dropped.
  void Answer(const v1::ReportCheckRequest& answer);

 private:
  struct Pending {
    std::string worker;
    v1::Check check;
    std::optional<v1::ReportCheckRequest> answer = {};
  };

  absl::StatusOr<std::string> Assign(const v1::Check& check, std::span<const v1::Worker> workers);

  StateStreams& streams_;
  absl::Mutex mutex_;
  std::map<std::string, Pending> pending_;
};

}  // namespace lockstep
