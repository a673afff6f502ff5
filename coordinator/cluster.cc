// The cluster's answers to clients and workers. cluster_advance.cc has what follows from them.
#include "coordinator/cluster.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/str_join.h"
#include "common/failure.h"
#include "common/job_state.h"
#include "common/lease.h"
#include "common/proto_time.h"
#include "common/run_spec.h"
#include "common/status.h"
#include "coordinator/admission.h"
#include "coordinator/results.h"

namespace lockstep {
namespace {

constexpr int kMaxSlots = 4096;
// A worker that takes this many leases to kill a rank has a device that hangs.
constexpr int kLeasesToKill = 12;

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

v1::Failure Interruption(std::string_view text) {
  return MakeFailure(v1::Failure::INTERRUPTION, text);
}

}  // namespace

absl::Status Cluster::Recover() {
  RETURN_IF_ERROR(roster_.Load());
  ASSIGN_OR_RETURN(std::vector<ActiveJob> unfinished, store_.Unfinished());
  jobs_.assign(std::make_move_iterator(unfinished.begin()),
               std::make_move_iterator(unfinished.end()));
  if (options_.adopts) grace_end_ = now_.steady + options_.lease;
  for (ActiveJob& active : jobs_) {
    for (v1::AttemptRecord& attempt : *active.record.mutable_attempts()) Adopt(active, attempt);
  }
  Advance();
  return absl::OkStatus();
}

void Cluster::Adopt(ActiveJob& active, v1::AttemptRecord& attempt) {
  absl::Status status = premises_.OpenAttempt(attempt.id());
  if (status.ok()) status = CommitCheckpoints(active, attempt, store_, premises_);
  if (!status.ok()) active.Blame(attempt, Interruption(status.message()));
  // The store in which ranks meet does not outlive the coordinator.
  if (!options_.adopts || (!attempt.ready() && attempt.parts_size() > 1))
    active.Blame(attempt, Interruption("the coordinator stopped"));
  for (v1::AttemptRecord::Part& part : *attempt.mutable_parts()) {
    const Roster::Member* known = roster_.Named(part.worker().name());
    if (part.released() || (known != nullptr && known->lease == part.lease_id())) continue;
    if (options_.adopts && known == nullptr) {
      Excuse(roster_.Add({part.worker(), part.lease_id(), now_.steady}));
    } else {
      active.Blame(attempt, Interruption("the coordinator stopped"));
      part.set_released(true);
    }
  }
}

void Cluster::SetTime(Time now) {
  // A coordinator that was held up has heard no heartbeat, and may have let leases run out.
  if (now.steady - std::exchange(now_, now).steady <= options_.lease / 2) return;
  for (auto& [name, member] : roster_.members()) Excuse(member);
}

void Cluster::Excuse(Roster::Member& member) const {
  member.heard = now_.steady;
  member.excused_until = now_.steady + 1.5 * options_.lease;
}

void Cluster::Tick() {
  std::vector<std::pair<const Roster::Member*, std::string>> lost;
  for (const auto& [name, member] : roster_.members()) {
    if (now_.steady - member.heard <= options_.lease) continue;
    lost.emplace_back(&member, "sent no heartbeat for " + absl::FormatDuration(options_.lease));
  }
  for (const auto& [member, how] : lost) Dismiss(*member, how);
  for (ActiveJob& active : jobs_) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      if (!active.stopping() && !attempt.has_failure()) continue;
      const absl::Time since = dying_.try_emplace(attempt.id(), now_.steady).first->second;
      if (now_.steady - since < kLeasesToKill * options_.lease) continue;
      for (const v1::AttemptRecord::Part& part : attempt.parts()) {
        if (!part.released()) Dismiss(**roster_.Holder(part.lease_id()), "cannot kill its ranks");
      }
    }
  }
  Advance();
}

absl::StatusOr<v1::Job> Cluster::CreateJob(const v1::CreateJobRequest& request) {
  ASSIGN_OR_RETURN(const auto earlier, store_.FindByRequest(request.request_id()));
  if (earlier && IsRepeat(request, *earlier)) return *earlier;
  if (earlier) {
    return absl::AlreadyExistsError(
        absl::StrCat("this request_id made the different job ", earlier->id(), "; use a new one"));
  }
  ASSIGN_OR_RETURN(v1::Job job, Admit(request));
  for (const v1::InputFile& input : job.inputs()) {
    const absl::Status stored =
        Within("inputs: " + input.path(), premises_.FindInput(input.digest()));
    if (absl::IsNotFound(stored))
      return absl::FailedPreconditionError(absl::StrCat(stored.message(), "; upload it first"));
    RETURN_IF_ERROR(stored);
  }
  RETURN_IF_ERROR(CheckConfinement(job));
  job.set_id("j-" + premises_.NewId());
  ActiveJob active = {job};
  active.Note(v1::Event::JOB_QUEUED, absl::StrCat("with seed ", job.seed()));
  RETURN_IF_ERROR(store_.Insert(active, request.request_id()));
  jobs_.push_back(std::move(active));
  Advance();
  return job;
}

absl::StatusOr<v1::Job> Cluster::ResumeJob(const v1::ResumeJobRequest& request) {
  const ActiveJob* known = FindJob(request.id());
  ASSIGN_OR_RETURN(ActiveJob active, known != nullptr ? *known : store_.Get(request.id()));
  if (!request.request_id().empty() && request.request_id() == active.record.resume_request_id())
    return active.job;
  if (!IsFinal(active.job.state())) {
    return absl::FailedPreconditionError(
        absl::StrCat(request.id(), " has not finished; watch it, or cancel it first"));
  }
  ASSIGN_OR_RETURN(active.job, Readmit(active.job, request));
  RETURN_IF_ERROR(CheckConfinement(active.job));
  RETURN_IF_ERROR(CheckResumable(active.job, store_));
  active.record.set_resume_request_id(request.request_id());
  if (request.allow_other_numerics()) active.record.set_mixes_numerics(true);
  active.Note(
      v1::Event::JOB_RESUMED,
      absl::StrCat(request.has_steps() ? absl::StrCat("to step ", request.steps()) : "to its end",
                   request.has_mesh() ? " with " + MeshText(request.mesh()) : "",
                   request.allow_other_numerics() ? ", under any numerics" : ""));
  SeekVerdicts(active);
  RETURN_IF_ERROR(store_.Update(active));
  jobs_.remove_if([&](const ActiveJob& other) { return &other == known; });
  const v1::Job job = jobs_.emplace_back(std::move(active)).job;
  Advance();
  return job;
}

absl::StatusOr<v1::Job> Cluster::GetJob(const std::string& id) {
  if (const ActiveJob* active = FindJob(id)) return active->job;
  ASSIGN_OR_RETURN(ActiveJob stored, store_.Get(id));
  return std::move(stored.job);
}

absl::StatusOr<v1::Job> Cluster::CancelJob(const std::string& id) {
  ActiveJob* active = FindJob(id);
  if (active != nullptr && !active->stopping() && !IsFinal(active->job.state())) {
    active->job.set_cancel_requested(true);
    active->is_dirty = true;
    Advance();
  }
  return GetJob(id);
}

absl::Status Cluster::DeleteJob(const std::string& id) {
  ASSIGN_OR_RETURN(const v1::Job job, GetJob(id));
  if (!IsFinal(job.state()))
    return absl::FailedPreconditionError(absl::StrCat(id, " has not finished; cancel it first"));
  ASSIGN_OR_RETURN(const JobStore::Garbage garbage, store_.Delete(id));
  Erase(garbage, premises_);
  jobs_.remove_if([&](const ActiveJob& active) { return active.job.id() == id; });
  return absl::OkStatus();
}

std::vector<v1::Worker> Cluster::Workers() {
  std::vector<v1::Worker> workers;
  for (WorkerView& view : Views()) workers.push_back(std::move(view.worker));
  return workers;
}

absl::StatusOr<v1::Worker> Cluster::DrainWorker(const std::string& name) {
  return ChangeWorker(name, &Roster::Drain);
}

absl::StatusOr<v1::Worker> Cluster::UncordonWorker(const std::string& name) {
  return ChangeWorker(name, &Roster::Uncordon);
}

absl::StatusOr<v1::Worker> Cluster::ChangeWorker(
    const std::string& name, absl::Status (Roster::*change)(const std::string&)) {
  const Roster::Member* member = roster_.Named(name);
  if (member == nullptr || member->stream == 0) {
    return absl::NotFoundError(
        absl::StrCat("no worker named ", name, " is connected; `lockstep workers` shows them"));
  }
  RETURN_IF_ERROR((roster_.*change)(name));
  Advance();
  const std::vector<v1::Worker> workers = Workers();
  return *std::ranges::find(workers, name, &v1::Worker::name);
}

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
    LOG(INFO) << "worker " << worker.name() << " joined with " << worker.slots() << " slots";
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
  Advance();
  return Session{member->lease, member->stream};
}

absl::Status Cluster::Heartbeat(const v1::HeartbeatRequest& request) {
  ASSIGN_OR_RETURN(Roster::Member * member, roster_.Holder(request.lease_id()));
  member->heard = now_.steady;
  if (request.leaving() && !std::exchange(member->leaving, true)) Advance();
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
  ++version_;
  if (report.released() || duty.active.is_dirty) Advance();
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

ActiveJob* Cluster::FindJob(const std::string& id) {
  for (ActiveJob& active : jobs_) {
    if (active.job.id() == id) return &active;
  }
  return nullptr;
}

std::vector<Cluster::Duty> Cluster::DutiesOf(const std::string& lease) {
  std::vector<Duty> duties;
  for (ActiveJob& active : jobs_) {
    for (v1::AttemptRecord& attempt : *active.record.mutable_attempts()) {
      for (v1::AttemptRecord::Part& part : *attempt.mutable_parts()) {
        if (!part.released() && part.lease_id() == lease) duties.push_back({active, attempt, part});
      }
    }
  }
  return duties;
}

absl::StatusOr<Cluster::Duty> Cluster::FindDuty(const std::string& lease,
                                                const std::string& attempt_id) {
  for (const Duty& duty : DutiesOf(lease)) {
    if (duty.attempt.id() == attempt_id) return duty;
  }
  return absl::AbortedError(absl::StrCat("attempt ", attempt_id, " is over"));
}

absl::Status Cluster::CheckConfinement(const v1::Job& job) {
  if (job.worker().empty()) return absl::OkStatus();
  const Roster::Member* member = roster_.Named(job.worker());
  if (member == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("no worker named ", job.worker(), " is connected"));
  }
  for (const v1::Run& run : job.runs()) {
    if (run.numerics().empty() || run.numerics() == member->worker.numerics()) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the job was trained under the numerics \"", run.numerics(), "\", and this worker has \"",
        member->worker.numerics(), "\"; to go on with other bits, give --allow-other-numerics"));
  }
  return absl::OkStatus();
}

void Cluster::Dismiss(const Roster::Member& member, std::string_view how) {
  const std::string event = absl::StrCat("worker ", member.worker.name(), " ", how);
  LOG(INFO) << event;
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
