#include "coordinator/cluster/admin_requests.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "coordinator/cluster/attempts.h"
#include "coordinator/cluster/reconcile.h"

namespace lockstep {
namespace {

absl::Status NoSuchWorker(const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("no worker named ", name, " is connected; `lockstep workers` shows them"));
}

}  // namespace

std::vector<v1::Team> AdminRequests::ListTeams() const {
  std::map<std::string, int> busy;
  for (const auto& [name, team] : state_.teams.all()) busy[name] = 0;
  for (const ActiveJob& active : state_.queue.jobs()) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      for (const auto& part : attempt.parts()) busy[active.job.team()] += part.ranks_size();
    }
  }
  std::vector<v1::Team> teams;
  for (const auto& [name, slots] : busy) teams.emplace_back(GetTeam(name)).set_busy_slots(slots);
  return teams;
}

absl::Status AdminRequests::SetTeam(const v1::Team& team) {
  RETURN_IF_ERROR(state_.teams.Set(team));
  Reconcile(state_);
  return absl::OkStatus();
}

std::vector<v1::Worker> AdminRequests::ListWorkers() const {
  std::map<std::string_view, int> busy;
  for (const ActiveJob& active : state_.queue.jobs()) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      for (const auto& part : attempt.parts()) busy[part.lease_id()] += part.ranks_size();
    }
  }
  std::vector<v1::Worker> workers;
  for (WorkerView& view : state_.ConnectedWorkers())
    workers.emplace_back(std::move(view.worker)).set_busy_slots(busy[view.lease]);
  return workers;
}

bool AdminRequests::IsConnected(const std::string& name) const {
  const Lease* lease = state_.leases.FindByName(name);
  return lease != nullptr && lease->has_stream() && !lease->removed;
}

absl::StatusOr<v1::Worker> AdminRequests::CordonWorker(const std::string& name) {
  v1::WorkerRecord record = state_.workers.Get(name);
  record.set_cordoned(true);
  return ReplaceRecord(record);
}

absl::StatusOr<v1::Worker> AdminRequests::DrainWorker(const std::string& name) {
  v1::WorkerRecord record = state_.workers.Get(name);
  record.set_drained(true);
  return ReplaceRecord(record);
}

absl::StatusOr<v1::Worker> AdminRequests::UncordonWorker(const std::string& name) {
  if (!IsConnected(name) && state_.workers.Find(name) == nullptr) return NoSuchWorker(name);
  RETURN_IF_ERROR(state_.workers.Erase(name));
  if (IsConnected(name)) return ReconcileWorker(name);
  v1::Worker absent;
  absent.set_name(name);
  return absent;
}

absl::Status AdminRequests::RemoveWorker(const std::string& name) {
  Lease* lease = state_.leases.FindByName(name);
  if (lease == nullptr && state_.workers.Find(name) == nullptr) return NoSuchWorker(name);
  if (lease != nullptr && !LivePartsOf(state_, *lease).empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("worker ", name, " has ranks; drain it first"));
  }
  if (lease != nullptr && lease->worker.version().empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "worker ", name, " is of release 0.1, and cannot be told to exit; stop its daemon first"));
  }
  RETURN_IF_ERROR(state_.workers.Erase(name));
  if (lease != nullptr) lease->removed = true;
  state_.changed.insert(name);
  Reconcile(state_);
  return absl::OkStatus();
}

v1::Worker AdminRequests::ReconcileWorker(const std::string& name) {
  Reconcile(state_);
  const std::vector<v1::Worker> workers = ListWorkers();
  return *std::ranges::find(workers, name, &v1::Worker::name);
}

absl::StatusOr<v1::Worker> AdminRequests::ReplaceRecord(const v1::WorkerRecord& record) {
  if (!IsConnected(record.name())) return NoSuchWorker(record.name());
  RETURN_IF_ERROR(state_.workers.Put(record));
  return ReconcileWorker(record.name());
}

}  // namespace lockstep
