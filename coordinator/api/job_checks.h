#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/api/shared_cluster.h"
#include "coordinator/api/state_streams.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// Hands the jobs of CreateJob and PlanJob calls to workers, which load the model to check and price
// it, and collects their answers. A check takes no slot and is not stored. Thread-safe.
class JobChecks {
 public:
  struct Request {
    v1::Check check;
    // If any are given, only one of these workers may do the check.
    std::vector<std::string> workers = {};
    // Unless it is empty, other requests with this key wait until EndTurn is called for this one.
    std::string key = {};
    absl::Duration patience = absl::InfiniteDuration();
  };

  // The references must outlive this object. `streams` is told when a worker's checks change.
  JobChecks(SharedCluster& cluster, StateStreams& streams) : cluster_(cluster), streams_(streams) {}

  // Gives the check to the least busy worker that can do it, and blocks until that has answered. It
  // never waits while it holds the cluster's lock.
  //   InvalidArgument: the job is wrong. Any other error says why there is no answer.
  //   FailedPrecondition: no worker can check the job, or too many calls are waiting already.
  //   DeadlineExceeded: the request's patience has run out.
  //   Cancelled: `is_wanted`, which is called every second or more often, has returned false.
  absl::StatusOr<v1::Plan> Run(const Request& request, absl::FunctionRef<bool()> is_wanted);
  // Returns false if another request still has this one's key after `timeout`. Run calls it too.
  bool TakeTurn(const Request& request, absl::Duration timeout);

  // Must follow Run or TakeTurn for a request that has a key, before that request is destroyed.
  void EndTurn(const Request& request);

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

  // Returns the connected workers that can do the check, the least busy first.
  absl::StatusOr<std::vector<std::string>> CapableWorkers(const Request& request);
  // Returns the worker with the fewest checks, or null if all have enough. The caller holds
  // `mutex_`.
  const std::string* Choose(std::span<const std::string> workers) const;
  // Returns the worker that got the check, or nothing if none became free within `timeout`.
  std::optional<std::string> Assign(const v1::Check& check, std::span<const std::string> workers,
                                    absl::Duration timeout);
  // Returns the check's result, or nothing if none came within `timeout`.
  std::optional<absl::StatusOr<v1::Plan>> AwaitAnswer(const std::string& id,
                                                      absl::Duration timeout);

  SharedCluster& cluster_;
  StateStreams& streams_;
  // The calls of Run that are under way.
  std::atomic<int> calls_ = 0;
  absl::Mutex mutex_;
  // The request whose turn it is, for each key.
  std::map<std::string, const Request*> turns_;
  // The checks that workers have been given, by id.
  std::map<std::string, Pending> pending_;
};

}  // namespace lockstep
