#pragma once

#include <set>
#include <span>
#include <string>

#include "tests/coordinator/simulation/fake_worker.h"

namespace lockstep::simulation {

// What the ranks of all attempts do: load a checkpoint, meet, take steps and save.
class FakeTraining {
 public:
  FakeTraining(World& world, FakeCoordinator& coordinator)
      : world_(world), coordinator_(coordinator) {}

  // Lets an attempt take one step if all its ranks live, whatever the coordinator thinks of it.
  void Step(const std::string& attempt_id, std::span<FakeWorker> workers);

 private:
  void Load(const FakeWorker& worker, FakeRanks& ranks);
  void Save(FakeRanks& ranks);

  World& world_;
  FakeCoordinator& coordinator_;
  // The attempts whose ranks have all met.
  std::set<std::string> met_;
};

}  // namespace lockstep::simulation
