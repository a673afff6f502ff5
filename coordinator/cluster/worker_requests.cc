// The cluster's answers to workers.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/log.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/failure.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/cluster.h"

namespace lockstep {
namespace {

constexpr int kMaxSlots = 4096;

absl::Status CheckWorker(const v1::RegisterRequest& request) {
  if (request.protocol() != kWorkerProtocol) {
    return absl::FailedPreconditionError(
        absl::StrCat("the worker speaks protocol ", std::max(request.protocol(), 1),
                     " and the coordinator ", kWorkerProtocol, "; install one release on both"));
  }
  const v1::Worker& worker = request.worker();
  if (worker.name().empty() || worker.slots() < 1 || worker.slots() > kMaxSlots ||
      (worker.device() != v1::CPU && worker.device() != v1::CUDA)) {
    return BadInput("a worker needs a name, a device and 1 to ", kMaxSlots, " slots");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Cluster::Session> Cluster::Join(const v1::RegisterRequest& request) {
  RETURN_IF_ERROR(CheckWorker(request));
  const v1::Worker& worker = request.worker();
  Roster::Member* member = roster_.Named(worker.name());
  if (request.lease_id().empty()) {
    if (member != nullptr && member->stream != 0) {
      // It may be this worker's own earlier life, whose lease has yet to run out.
      if (now_.steady - member->heard > kDefaultLease / 2)
        return absl::UnavailableError(
            "a worker of that name has fallen silent, and still has its lease");
      return absl::AlreadyExistsError(absl::StrCat(
          "a worker named ", worker.name(), " is connected already; give this one another --name"));
    }
    if (member != nullptr) Dismiss(*member, "gave up its lease");
    member = &roster_.Add({worker, premises_.NewId(), now_.steady});
    LogEvent("worker_joined", "with " + Counted(worker.slots(), "slot"),
             {{"worker", worker.name()}});
  } else {
    ASSIGN_OR_RETURN(member, roster_.Holder(request.lease_id()));
  }
  for (const Duty& duty : DutiesOf(member->lease)) {
    if (std::ranges::count(request.attempt_ids(), duty.attempt.id()) == 0) {
      // It never heard of the attempt, or is done with it. It must not start it now.
      duty.active.Blame(duty.attempt, Interruption("the coordinator was out of reach"));
      duty.part.set_released(true);
      duty.active.is_dirty = true;
    } else if (member->stream == 0 && !duty.attempt.has_failure()) {
      duty.active.Note(v1::Event::ATTEMPT_ADOPTED, "on worker " + worker.name(),
                       &duty.active.RunOf(duty.attempt));
    }
  }
  member->heard = now_.steady;
  member->stream = ++streams_;
  news_.insert(worker.name());
  Advance();
  return Session{member->lease, member->stream};
}

absl::Status Cluster::Heartbeat(const v1::HeartbeatRequest& request) {
  ASSIGN_OR_RETURN(Roster::Member * member, roster_.Holder(request.lease_id()));
  member->heard = now_.steady;
  if (request.has_free_disk_bytes()) member->worker.set_free_disk_bytes(request.free_disk_bytes());
  if (request.leaving() && !std::exchange(member->leaving, true)) {
    news_.insert(member->worker.name());
    Advance();
  }
  return absl::OkStatus();
}

void Cluster::Disconnect(const Session& session) {
  const absl::StatusOr<Roster::Member*> member = roster_.Holder(session.lease);
  if (!member.ok() || (*member)->stream != session.stream) return;
  Dismiss(**member, "disconnected");
  Advance();
}

absl::StatusOr<v1::RegisterResponse> Cluster::Assignments(const Session& session) {
  ASSIGN_OR_RETURN(const Roster::Member* member, roster_.Holder(session.lease));
  if (member->stream != session.stream) return absl::CancelledError("a newer stream has the lease");
  v1::RegisterResponse response;
  response.set_lease_id(session.lease);
  *response.mutable_lease() = ToProto(options_.lease);
  response.set_leaving(member->leaving);
  response.set_removed(member->removed);
  for (const Duty& duty : DutiesOf(session.lease)) {
    v1::Assignment& assignment = *response.add_assignments() =
        AssignmentOf(duty.active, duty.attempt, duty.part);
    assignment.set_checkpoint_folder(premises_.SharedFolder(duty.attempt.id()));
  }
  return response;
}

absl::Status Cluster::Report(const v1::ReportAttemptRequest& request) {
  ASSIGN_OR_RETURN(const Duty duty, FindDuty(request.lease_id(), request.attempt_id()));
  const v1::Report& report = request.report();
  const int64_t expected = duty.part.sequence() + 1;
  if (request.sequence() < expected) return absl::OkStatus();
  for (const v1::Failure& failure : report.failures()) Blame(duty, failure);
  duty.part.set_released(report.released());
  if (request.sequence() > expected) {
    // A report could not be stored, so nothing after it may be.
    duty.active.Blame(duty.attempt, Interruption("the coordinator lost a report"));
    duty.active.is_dirty = true;
  } else if (const absl::Status taken = Take(duty, report); !taken.ok()) {
    Blame(duty, MakeFailure(v1::Failure::PERMANENT, taken.message()));
  }
  news_.insert(duty.active.job.id());
  if (report.released()) news_.insert(duty.part.worker().name());
  const bool has_ended =
      std::ranges::all_of(duty.attempt.parts(), &v1::AttemptRecord::Part::released);
  if (!has_ended && report.failures().empty() && !duty.active.is_dirty) return absl::OkStatus();
  duty.active.has_news = true;
  Advance();
  return absl::OkStatus();
}

absl::Status Cluster::Take(const Duty& duty, const v1::Report& report) {
  duty.active.TakeProgress(duty.attempt, report);
  duty.part.set_sequence(duty.part.sequence() + 1);
  const absl::Status stored = store_.Record(duty.active, duty.attempt.run(), report);
  if (!stored.ok()) duty.part.set_sequence(duty.part.sequence() - 1);
  if (!stored.ok() || report.parts().empty()) return stored;
  return CommitCheckpoints(duty.active, duty.attempt, store_, premises_);
}

absl::Status Cluster::CheckAttempt(const std::string& lease, const std::string& attempt_id) {
  return FindDuty(lease, attempt_id).status();
}

absl::StatusOr<JobStore::SavedCheckpoint> Cluster::RestorePoint(
    const v1::GetRestorePointRequest& request) {
  ASSIGN_OR_RETURN(const Duty duty, FindDuty(request.lease_id(), request.attempt_id()));
  ASSIGN_OR_RETURN(auto saved, store_.GetCheckpoint(duty.active.job.id(), duty.attempt.run(),
                                                    duty.attempt.start_step()));
  if (saved) return *std::move(saved);
  return absl::NotFoundError("the attempt starts from no checkpoint");
}

std::vector<Cluster::Duty> Cluster::DutiesOf(const std::string& lease) {
  std::vector<Duty> duties;
  const absl::StatusOr<Roster::Member*> member = roster_.Holder(lease);
  if (!member.ok()) return duties;
  std::erase_if((*member)->jobs, [&](const std::string& id) {
    ActiveJob* active = FindJob(id);
    if (active == nullptr) return true;
    const size_t before = duties.size();
    for (v1::AttemptRecord& attempt : *active->record.mutable_attempts()) {
      for (v1::AttemptRecord::Part& part : *attempt.mutable_parts()) {
        if (!part.released() && part.lease_id() == lease)
          duties.push_back({*active, attempt, part});
      }
    }
    return duties.size() == before;
  });
  return duties;
}

absl::StatusOr<Cluster::Duty> Cluster::FindDuty(const std::string& lease,
                                                const std::string& attempt_id) {
  for (const Duty& duty : DutiesOf(lease)) {
    if (duty.attempt.id() == attempt_id) return duty;
  }
  return absl::AbortedError(absl::StrCat("attempt ", attempt_id, " is over"));
}

void Cluster::Dismiss(const Roster::Member& member, std::string_view how) {
  const std::string event = absl::StrCat("worker ", member.worker.name(), " ", how);
  LogEvent("worker_left", how, {{"worker", member.worker.name()}});
  news_.insert(member.worker.name());
  for (const Duty& duty : DutiesOf(member.lease)) {
    std::vector<int> ranks;
    for (const v1::Assignment::Rank& rank : duty.part.ranks()) ranks.push_back(rank.rank());
    Blame(duty,
          MakeFailure(v1::Failure::LOST_WORKER, absl::StrCat(event, ", and with it went rank ",
                                                             absl::StrJoin(ranks, ", rank "))));
    duty.part.set_released(true);
    duty.active.is_dirty = true;
  }
  roster_.Remove(member);
}

void Cluster::Blame(const Duty& duty, v1::Failure failure) {
  const v1::Failure::Kind kind = failure.kind();
  const auto is_excused = [&](const v1::AttemptRecord::Part& part) {
    return !part.released() && now_.steady <= (*roster_.Holder(part.lease_id()))->excused_until;
  };
  if (std::ranges::any_of(duty.attempt.parts(), is_excused) &&
      (kind == v1::Failure::LOST_WORKER || kind == v1::Failure::LOST_TOUCH)) {
    failure = Interruption("the coordinator was away, and " + failure.text());
  }
  duty.active.Blame(duty.attempt, failure);
}

}  // namespace lockstep
