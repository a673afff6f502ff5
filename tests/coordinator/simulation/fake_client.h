#pragma once

#include <string>

#include "tests/coordinator/simulation/fake_coordinator.h"

namespace lockstep::simulation {

// The user of one random job.
class FakeClient {
 public:
  // Each client needs its own `index`.
  FakeClient(World& world, FakeCoordinator& coordinator, int index);

  // Empty until a submission has been answered.
  const std::string& job_id() const { return job_id_; }

  // Sends the same request each time, which must never make a second job.
  void Submit();
  // Cancels the job if it is unfinished, and otherwise resumes it.
  void CancelOrResume();

 private:
  World& world_;
  FakeCoordinator& coordinator_;
  v1::CreateJobRequest request_;
  std::string job_id_;
  int requests_ = 0;
};

}  // namespace lockstep::simulation
