#pragma once

#include <functional>
#include <optional>

#include "coordinator/cluster/cluster.h"
#include "tests/coordinator/simulation/fake_environment.h"
#include "tests/coordinator/simulation/world.h"

namespace lockstep::simulation {

// The process around a real Cluster. It can be killed and restarted, can crash in the middle of a
// call, and can find its disk full. The database and the files outlive each crash.
class FakeCoordinator {
 public:
  FakeCoordinator(World& world, Database& database);

  // Is called when the coordinator dies, which closes all its streams.
  std::function<void()> on_death;
  // Is called now and then in the middle of a call, and must not call Survived.
  std::function<void()> interfere;
  bool may_crash_within_calls = false;

  void Start();
  void Kill();
  bool is_up() const { return cluster_.has_value(); }
  // Call it after each call to the cluster. It returns false if the coordinator died meanwhile, in
  // which case the answer never arrives.
  bool Survived();

  bool is_disk_full() const { return is_disk_full_; }
  void SetDiskFull(bool is_full);
  // Returns how many rows have ever been changed.
  int64_t DatabaseChanges();

  // The coordinator must be up.
  Cluster* operator->() { return &*cluster_; }
  Stores& stores() { return stores_; }
  FakeEnvironment& files() { return files_; }

 private:
  // Lets writes fail while the coordinator is dead or its disk is full.
  void UpdateWritability();

  World& world_;
  Database& database_;
  Stores stores_;
  FakeEnvironment files_;
  std::optional<Cluster> cluster_;
  bool is_serving_ = false;
  bool has_crashed_ = false;
  bool is_disk_full_ = false;
};

}  // namespace lockstep::simulation
