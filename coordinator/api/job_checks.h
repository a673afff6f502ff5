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

// The jobs that workers are checking for clients. They take no slot and are not stored.
// Thread-safe.
class Checks {
 public:
  // `feeds` hear of the workers that have something new, and must outlive this object.
  explicit Checks(Feeds& feeds) : feeds_(feeds) {}

  // Gives the check to the least busy of `workers` that can do it, and waits for the answer for as
  // long as `should_wait` says so of that worker. ResourceExhausted if all of them are busy; the
  // other errors are those of PlanJob.
  absl::StatusOr<v1::Plan> Run(v1::Check check, std::span<const v1::Worker> workers,
                               absl::FunctionRef<bool(const std::string&)> should_wait);

  void ListFor(const std::string& worker, v1::RegisterResponse& response);
  void Answer(const v1::ReportCheckRequest& answer);

 private:
  struct Pending {
    std::string worker;
    v1::Check check;
    std::optional<v1::ReportCheckRequest> answer = {};
  };

  absl::StatusOr<std::string> Assign(const v1::Check& check, std::span<const v1::Worker> workers);

  Feeds& feeds_;
  absl::Mutex mutex_;
  std::map<std::string, Pending> pending_;
};

}  // namespace lockstep
