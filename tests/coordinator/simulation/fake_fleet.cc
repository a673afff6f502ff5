#include "tests/coordinator/simulation/fake_fleet.h"

#include <algorithm>

#include "common/net/lease.h"

namespace lockstep::simulation {

FakeFleet::FakeFleet(World& world, FakeCoordinator& coordinator)
    : world_(world), coordinator_(coordinator), training_(world, coordinator) {
  coordinator.on_death = [this] {
    closed_streams_.clear();
    for (FakeWorker& worker : workers_) {
      worker.stream.reset();
      worker.in_flight.clear();
    }
  };
}

void FakeFleet::AddWorker() {
  v1::Worker facts;
  facts.set_name(absl::StrCat("w", workers_.size()));
  facts.set_slots(2);
  facts.set_device(v1::CPU);
  facts.set_numerics("n");
  workers_.push_back({facts});
}

void FakeFleet::Work(FakeWorker& worker) {
  Register(worker);
  if (!world_.MisbehavesOneIn(5)) SendAssignments(worker);
  while (!worker.in_flight.empty() && !worker.is_cut_off && !world_.MisbehavesOneIn(5))
    ReadAssignments(worker);
  for (const auto& [id, ranks] : worker.attempts) training_.Step(id, workers_);
  SendReports(worker);
}

void FakeFleet::KeepLeases() {
  for (FakeWorker& worker : workers_) {
    if (!worker.lease.empty() && world_.now >= worker.expiry) HangUp(worker);
    Register(worker);
    SendHeartbeat(worker);
  }
}

void FakeFleet::SendHeartbeat(FakeWorker& worker) {
  if (worker.lease.empty() || !worker.Reaches(coordinator_)) return;
  v1::HeartbeatRequest request;
  request.set_lease_id(worker.lease);
  request.set_leaving(worker.is_leaving);
  const bool renewed = coordinator_->worker_requests().Heartbeat(request).ok();
  if (!coordinator_.Survived()) return;
  worker.expiry = world_.now + kLease;
  if (!renewed) HangUp(worker);
}

void FakeFleet::HangUp(FakeWorker& worker) {
  if (worker.stream && !worker.is_cut_off) closed_streams_.push_back(*worker.stream);
  worker.LoseLease();
}

void FakeFleet::NoticeClosedStreams() {
  while (coordinator_.is_up() && !closed_streams_.empty()) {
    const WorkerStream stream = closed_streams_.back();
    closed_streams_.pop_back();
    coordinator_->worker_requests().Disconnect(stream);
    coordinator_.Survived();
  }
}

void FakeFleet::DeliverLateReport() {
  if (delayed_reports_.empty() || !coordinator_.is_up()) return;
  const v1::ReportAttemptRequest& request = delayed_reports_[world_.Below(delayed_reports_.size())];
  WorkerRequests& requests = coordinator_->worker_requests();
  const bool is_current = requests.FindAttempt(request.lease_id(), request.attempt_id()).ok();
  const int64_t changes = coordinator_.DatabaseChanges();
  const absl::Status taken = requests.Report(request);
  ++world_.tally[is_current ? "late reports" : "stale reports"];
  Require(is_current || (absl::IsAborted(taken) && changes == coordinator_.DatabaseChanges()),
          "a stale attempt writes nothing");
  coordinator_.Survived();
}

void FakeFleet::Register(FakeWorker& worker) {
  if (!worker.Reaches(coordinator_) || worker.stream) return;
  v1::RegisterRequest request;
  *request.mutable_worker() = worker.facts;
  request.set_protocol(kWorkerProtocol);
  request.set_lease_id(worker.lease);
  for (const auto& [id, ranks] : worker.attempts) request.add_attempt_ids(id);
  const absl::StatusOr<WorkerStream> stream = coordinator_->worker_requests().Register(request);
  if (!coordinator_.Survived()) return;
  if (!stream.ok()) return worker.LoseLease();
  worker.stream = *stream;
  worker.lease = stream->lease_id;
  worker.expiry = world_.now + kLease;
}

// Like the server, this sends a worker nothing unless the cluster has named it among its changes.
void FakeFleet::SendAssignments(FakeWorker& worker) {
  if (!worker.Reaches(coordinator_) || !worker.stream) return;
  const std::set<std::string> changed = coordinator_->TakeChanges();
  for (FakeWorker& any : workers_)
    any.needs_refresh = any.needs_refresh || changed.contains(any.facts.name());
  if (!std::exchange(worker.needs_refresh, false)) return;
  auto wanted = coordinator_->worker_requests().Assignments(*worker.stream);
  wanted.ok() ? worker.in_flight.push_back(*std::move(wanted)) : worker.LoseLease();
}

void FakeFleet::ReadAssignments(FakeWorker& worker) {
  const v1::RegisterResponse wanted = std::move(worker.in_flight.front());
  worker.in_flight.pop_front();
  std::erase_if(worker.attempts, [&](const auto& entry) {
    return std::ranges::count(wanted.assignments(), entry.first, &v1::Assignment::attempt_id) == 0;
  });
  for (const v1::Assignment& assignment : wanted.assignments()) {
    if (!worker.attempts.contains(assignment.attempt_id())) CheckNewAssignment(worker, assignment);
    FakeRanks& ranks = worker.attempts[assignment.attempt_id()];
    ranks.assignment = assignment;
    if (assignment.stop()) ranks.End(std::nullopt);
  }
  if (wanted.leaving() && wanted.assignments().empty()) {
    HangUp(worker);
    worker.is_up = worker.is_leaving = false;
  }
}

void FakeFleet::CheckNewAssignment(const FakeWorker& worker, const v1::Assignment& assignment) {
  Require(started_.emplace(worker.facts.name(), assignment.attempt_id()).second,
          "no worker starts an attempt twice");
  for (const auto& [id, other] : worker.attempts) {
    for (const v1::Assignment::Rank& rank : assignment.ranks()) {
      Require(!other.alive || std::ranges::count(other.assignment.ranks(), rank.slot(),
                                                 &v1::Assignment::Rank::slot) == 0,
              "no slot is booked twice");
    }
  }
  const v1::JobSpec& spec = assignment.spec();
  if (spec.name() == "reference") return;
  Require(spec.mesh().shard() >= spec.min_mesh().shard(), "no mesh is below min_mesh");
  if (spec.mesh().shard() < spec.cut().data()) ++world_.tally["smaller meshes"];
}

void FakeFleet::SendReports(FakeWorker& worker) {
  for (auto& [id, ranks] : worker.attempts) {
    if (!ranks.unacknowledged && ranks.queued.ByteSizeLong() > 0) {
      v1::ReportAttemptRequest& request = ranks.unacknowledged.emplace();
      request.set_lease_id(worker.lease);
      request.set_attempt_id(id);
      request.set_sequence(++ranks.sequence);
      request.mutable_report()->Swap(&ranks.queued);
    }
    if (!ranks.unacknowledged || !worker.Reaches(coordinator_)) continue;
    if (world_.MisbehavesOneIn(4)) delayed_reports_.push_back(*ranks.unacknowledged);
    if (world_.MisbehavesOneIn(8)) continue;  // The request is lost.
    const absl::Status taken = coordinator_->worker_requests().Report(*ranks.unacknowledged);
    if (!coordinator_.Survived() || world_.MisbehavesOneIn(8)) continue;  // The answer is lost.
    if (!taken.ok()) ranks.End(std::nullopt);
    // A worker repeats its last report for as long as the attempt is among its assignments.
    if (!ranks.unacknowledged->report().released()) ranks.unacknowledged.reset();
  }
}

}  // namespace lockstep::simulation
