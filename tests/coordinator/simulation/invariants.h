#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "tests/coordinator/simulation/fake_client.h"

namespace lockstep::simulation {

// Checks what must be true of the stored jobs. Each method throws if an invariant is broken.
class Invariants {
 public:
  Invariants(World& world, FakeCoordinator& coordinator)
      : world_(world), coordinator_(coordinator) {}

  // Set once there has been a fault that may count towards `max_attempts`.
  bool attempts_may_fail = false;
  // Set once there has been a fault that may fail a job before its attempts are used up.
  bool jobs_may_fail_early = false;

  // Call it after each action.
  void CheckAlways(std::span<const FakeClient> clients);
  // Call it for each job once all have finished.
  void CheckFinished(const std::string& job_id);

 private:
  void CheckCheckpoints(const v1::Job& job, int run);
  void CheckVerdict(const v1::Run& candidate);
  void CheckComparison(const v1::Job& job);
  void CheckEvents(const std::string& job_id);
  void CheckTraining(const v1::Job& job, int run);

  World& world_;
  FakeCoordinator& coordinator_;
  int64_t checked_changes_ = -1;
  // By job and run, the step of the newest undamaged checkpoint at the last check.
  std::map<std::pair<std::string, int>, int> newest_steps_;
};

}  // namespace lockstep::simulation
