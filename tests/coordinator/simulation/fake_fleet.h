#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tests/coordinator/simulation/fake_training.h"

namespace lockstep::simulation {

// The workers' side of the protocol, and the unreliable network between them and the coordinator.
class FakeFleet {
 public:
  FakeFleet(World& world, FakeCoordinator& coordinator);

  // Adds a worker with two slots.
  void AddWorker();
  std::vector<FakeWorker>& workers() { return workers_; }
  FakeWorker& AnyWorker() { return workers_[world_.Below(workers_.size())]; }

  // Gives a worker one turn: it registers, reads its assignments, trains a step and reports.
  void Work(FakeWorker& worker);
  // After time has passed, lets each worker give up its lease, register or send a heartbeat.
  void KeepLeases();
  void SendHeartbeat(FakeWorker& worker);
  // The worker kills its ranks and closes its stream, which the coordinator notices later.
  void HangUp(FakeWorker& worker);
  void NoticeClosedStreams();
  // Delivers a copy of some earlier report.
  void DeliverLateReport();

 private:
  void Register(FakeWorker& worker);
  void SendAssignments(FakeWorker& worker);
  void ReadAssignments(FakeWorker& worker);
  void CheckNewAssignment(const FakeWorker& worker, const v1::Assignment& assignment);
  void SendReports(FakeWorker& worker);

  World& world_;
  FakeCoordinator& coordinator_;
  FakeTraining training_;
  std::vector<FakeWorker> workers_;
  std::vector<v1::ReportAttemptRequest> delayed_reports_;
  std::vector<WorkerStream> closed_streams_;
  // The worker's name and the attempt's id of each part that was ever started.
  std::set<std::pair<std::string, std::string>> started_;
};

}  // namespace lockstep::simulation
