// Draws the schedule: who acts next, and which fault strikes when.
#include "tests/coordinator/simulation/simulation.h"

#include <algorithm>
#include <array>

#include "common/spec/job_state.h"
#include "coordinator/store/schema.h"
#include "tests/coordinator/simulation/fake_fleet.h"
#include "tests/coordinator/simulation/invariants.h"

namespace lockstep::simulation {
namespace {

enum Fault : uint8_t {
  // These may count towards `max_attempts`.
  kRankCrash,
  kWorkerCrash,
  kPartition,
  kFullDisk,
  kBadData,
  // These never may.
  kCoordinatorCrash,
  kDamagedCheckpoints,
  kDrain,
  kCancelOrResume,
  kFaultCount
};

class Simulation {
 public:
  // `database` must be migrated and have no jobs, and Run leaves it that way.
  Simulation(uint64_t seed, Database& database, Tally& tally)
      : world_{std::mt19937_64(seed), tally}, coordinator_(world_, database) {
    for (bool& allowed : allowed_) allowed = world_.OneIn(2);
    coordinator_.may_crash_within_calls = allowed_[kCoordinatorCrash];
    for (int count = 2 + world_.Below(2); count > 0; --count) fleet_.AddWorker();
    for (int index = 0, count = 1 + world_.Below(2); index < count; ++index)
      clients_.emplace_back(world_, coordinator_, index);
    coordinator_.interfere = [this] { Interfere(); };
    coordinator_.Start();
  }

  void Run() {
    for (int turns = 30 + world_.Below(110); turns > 0; --turns) {
      world_.OneIn(6) ? InjectFault() : Act();
      invariants_.CheckAlways(clients_);
    }
    EndFaults();
    for (int round = 0; !AreAllJobsFinal(); ++round) {
      Require(round < 2000, "every job ends once the faults do");
      LetAllAct();
      if (round % 4 == 3) PassTime(absl::Seconds(3));
      invariants_.CheckAlways(clients_);
    }
    for (const FakeClient& client : clients_) invariants_.CheckFinished(client.job_id());
    DeleteAll();
  }

 private:
  FakeClient& AnyClient() { return clients_[world_.Below(clients_.size())]; }

  void PassTime(absl::Duration time) {
    world_.now += time;
    if (coordinator_.is_up()) coordinator_->SetTime({world_.now, world_.now});
    fleet_.KeepLeases();
    if (coordinator_.is_up()) coordinator_->Tick();
    coordinator_.Survived();
  }

  void Act() {
    const int choice = world_.Below(20);
    if (!coordinator_.is_up() && choice < 5) return coordinator_.Start();
    if (choice < 1) return Judge();
    if (choice < 12) return fleet_.Work(fleet_.AnyWorker());
    if (choice < 14) return AnyClient().Submit();
    if (choice < 16) return fleet_.DeliverLateReport();
    if (choice < 17) return fleet_.NoticeClosedStreams();
    PassTime(absl::Seconds(1 + world_.Below(4)));
  }

  void Judge() {
    if (coordinator_.is_up() && coordinator_->has_unjudged_jobs()) coordinator_->Judge();
    coordinator_.Survived();
  }

  // Another call gets the cluster's lock while a report is stored or a comparison is judged.
  void Interfere() {
    const FakeWorker& worker = fleet_.AnyWorker();
    if (allowed_[kCancelOrResume] && world_.OneIn(2)) {
      coordinator_->job_requests().Cancel(AnyClient().job_id()).IgnoreError();
    } else if (allowed_[kWorkerCrash] && worker.stream) {
      invariants_.attempts_may_fail = true;
      coordinator_->worker_requests().Disconnect(*worker.stream);
    } else {
      return;
    }
    ++world_.tally["calls within a call"];
  }

  void InjectFault() {
    const auto fault = static_cast<Fault>(world_.Below(kFaultCount));
    if (!allowed_[fault]) return;
    ++world_.tally["faults"];
    if (fault <= kBadData) invariants_.attempts_may_fail = true;
    if (fault == kBadData || fault == kFullDisk) invariants_.jobs_may_fail_early = true;
    FakeWorker& worker = fleet_.AnyWorker();
    FakeClient& client = AnyClient();
    switch (fault) {
      case kRankCrash:
      case kBadData:
        for (auto& [id, ranks] : worker.attempts)
          ranks.End(fault == kBadData ? v1::Failure::PERMANENT : v1::Failure::CRASH);
        return;
      case kWorkerCrash:
        fleet_.HangUp(worker);
        worker.is_up = !worker.is_up;
        return;
      case kPartition:
        worker.is_cut_off = !worker.is_cut_off;
        for (int turn = world_.Below(5); turn > 0; --turn) PassTime(absl::Seconds(3));
        return;
      case kFullDisk:
        return coordinator_.SetDiskFull(!coordinator_.is_disk_full());
      case kCoordinatorCrash:
        coordinator_.Kill();
        if (world_.OneIn(3)) PassTime(absl::Seconds(world_.Below(20)));
        return;
      case kDamagedCheckpoints:
        for (auto& [folder, is_damaged] : coordinator_.files().sealed)
          is_damaged = is_damaged || world_.OneIn(2);
        return;
      case kDrain:
        return Drain(worker);
      default:
        return client.CancelOrResume();
    }
  }

  // The worker asks to leave, or an admin cordons or drains it.
  void Drain(FakeWorker& worker) {
    if (world_.OneIn(2)) {
      worker.is_leaving = true;
      return fleet_.SendHeartbeat(worker);
    }
    const auto change =
        world_.OneIn(3) ? &AdminRequests::CordonWorker : &AdminRequests::DrainWorker;
    if (coordinator_.is_up())
      (coordinator_->admin_requests().*change)(worker.facts.name()).IgnoreError();
    coordinator_.Survived();
  }

  void EndFaults() {
    world_.is_unreliable = false;
    coordinator_.SetDiskFull(false);
    if (!coordinator_.is_up()) coordinator_.Start();
    for (FakeWorker& worker : fleet_.workers()) worker.is_cut_off = false;
  }

  // One round of the calm period, in which an admin also puts all workers back into service.
  void LetAllAct() {
    Judge();
    fleet_.NoticeClosedStreams();
    for (FakeClient& client : clients_) {
      if (client.job_id().empty()) client.Submit();
    }
    for (FakeWorker& worker : fleet_.workers()) {
      worker.is_up = true;
      fleet_.Work(worker);
    }
    AdminRequests& admin = coordinator_->admin_requests();
    for (const v1::Worker& worker : admin.ListWorkers()) {
      if (worker.draining() || worker.cordoned() || !worker.quarantined_slots().empty())
        admin.UncordonWorker(worker.name()).IgnoreError();
    }
  }

  bool AreAllJobsFinal() {
    const auto is_final = [&](const FakeClient& client) {
      return !client.job_id().empty() &&
             IsFinal(coordinator_->job_requests().Get(client.job_id())->state());
    };
    return std::ranges::all_of(clients_, is_final) &&
           coordinator_.stores().jobs().Unfinished()->empty();
  }

  void DeleteAll() {
    for (const FakeClient& client : clients_) {
      Require(coordinator_->job_requests().Delete(client.job_id()).ok(),
              "a finished job can be deleted");
    }
    Stores& stores = coordinator_.stores();
    while (const std::optional<UnusedFiles> unused = *stores.PurgeSome()) {
      for (const std::string& folder : unused->sealed_folders)
        coordinator_.files().EraseSealed(folder);
    }
    Require(stores.jobs().List({}, 0, 1)->items.empty(), "a repeated request makes one job");
    Require(coordinator_.files().open.empty() && coordinator_.files().sealed.empty(),
            "no file is left");
    stores.database().Execute("DELETE FROM workers", {}).IgnoreError();
  }

  World world_;
  FakeCoordinator coordinator_;
  FakeFleet fleet_{world_, coordinator_};
  Invariants invariants_{world_, coordinator_};
  std::vector<FakeClient> clients_;
  // Each schedule has only some kinds of fault, so that the harsh ones do not hide the others.
  std::array<bool, kFaultCount> allowed_ = {};
};

}  // namespace

Tally Simulate(uint64_t seeds) {
  Database database = Database::Open(":memory:").value();
  Require(Migrate(database).ok(), "an empty database migrates");
  Tally tally;
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    try {
      Simulation(seed, database, tally).Run();
    } catch (const std::exception& broken) {
      throw std::runtime_error(absl::StrCat("seed ", seed, " breaks this: ", broken.what()));
    }
  }
  return tally;
}

}  // namespace lockstep::simulation
