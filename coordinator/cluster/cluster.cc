// The cluster's start and its answers to clients. cluster_workers.cc has those to workers, and
// cluster_advance.cc what follows from both.
#include "coordinator/cluster/cluster.h"

#include <algorithm>

#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/failure.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "coordinator/cluster/admission.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/scheduler.h"

namespace lockstep {
namespace {

// A worker that takes this many leases to kill a rank has a device that hangs.
constexpr int kLeasesToKill = 12;

absl::Status NoSuchWorker(const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("no worker named ", name, " is connected; `lockstep workers` shows them"));
}

absl::Status CheckBacklog(const std::list<ActiveJob>& jobs, const std::string& team) {
  constexpr int kMaxUnfinished = 10'000;
  const auto is_theirs = [&](const ActiveJob& active) { return active.job.team() == team; };
  if (std::ranges::count_if(jobs, is_theirs) < kMaxUnfinished) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "team ", team, " has ", kMaxUnfinished, " unfinished jobs; wait for some, or cancel them"));
}

}  // namespace

absl::Status Cluster::Recover() {
  RETURN_IF_ERROR(roster_.Load());
  RETURN_IF_ERROR(teams_.Load());
  ASSIGN_OR_RETURN(std::vector<ActiveJob> unfinished, store_.Unfinished());
  jobs_.assign(std::make_move_iterator(unfinished.begin()),
               std::make_move_iterator(unfinished.end()));
  jobs_.sort(IsAhead);
  if (options_.adopts) grace_end_ = now_.steady + options_.lease;
  for (ActiveJob& active : jobs_) {
    jobs_by_id_[active.job.id()] = &active;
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
  Engage(active, attempt);
}

void Cluster::Engage(const ActiveJob& active, const v1::AttemptRecord& attempt) {
  for (const v1::AttemptRecord::Part& part : attempt.parts()) {
    if (!part.released()) (*roster_.Holder(part.lease_id()))->jobs.insert(active.job.id());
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
  leases_lost_ += std::ssize(lost);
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

absl::StatusOr<v1::Job> Cluster::CreateJob(const v1::CreateJobRequest& request,
                                           const std::string& submitter) {
  ASSIGN_OR_RETURN(const auto earlier, store_.FindByRequest(RequestKey(request)));
  if (earlier && IsRepeat(request, *earlier)) return *earlier;
  if (earlier) {
    return absl::AlreadyExistsError(
        absl::StrCat("this request_id made the different job ", earlier->id(), "; use a new one"));
  }
  ASSIGN_OR_RETURN(v1::Job job, Admit(request));
  for (const v1::InputFile& input : job.inputs())
    RETURN_IF_ERROR(MissingInput(input, premises_.FindInput(input.digest())));
  RETURN_IF_ERROR(CheckConfinement(job));
  RETURN_IF_ERROR(CheckBacklog(jobs_, job.team()));
  job.set_submitter(submitter);
  job.set_id("j-" + premises_.NewId());
  ActiveJob active = {job};
  active.record.set_turn(NextTurn());
  active.Note(v1::Event::JOB_QUEUED, absl::StrCat("with seed ", job.seed()));
  RETURN_IF_ERROR(store_.Insert(active, RequestKey(request)));
  Enqueue(std::move(active));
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
  RETURN_IF_ERROR(CheckBacklog(jobs_, active.job.team()));
  active.record.set_turn(NextTurn());
  active.record.set_resume_request_id(request.request_id());
  if (request.allow_other_numerics()) active.record.set_mixes_numerics(true);
  active.Note(
      v1::Event::JOB_RESUMED,
      absl::StrCat(request.has_steps() ? absl::StrCat("to step ", request.steps()) : "to its end",
                   request.has_mesh() ? " with " + MeshText(request.mesh()) : "",
                   request.allow_other_numerics() ? ", under any numerics" : ""));
  SeekVerdicts(active);
  RETURN_IF_ERROR(store_.Update(active));
  Dequeue(request.id());
  v1::Job job = active.job;
  Enqueue(std::move(active));
  return job;
}

int64_t Cluster::NextTurn() const {
  int64_t last = 0;
  for (const ActiveJob& active : jobs_) last = std::max(last, active.record.turn());
  return last + 1;
}

void Cluster::Enqueue(ActiveJob active) {
  const auto place = std::ranges::upper_bound(jobs_, active, IsAhead);
  ActiveJob& queued = *jobs_.insert(place, std::move(active));
  queued.has_news = true;
  jobs_by_id_[queued.job.id()] = &queued;
  Advance();
}

void Cluster::Dequeue(const std::string& id) {
  news_.insert(id);
  if (const auto known = jobs_by_id_.extract(id))
    jobs_.remove_if([&](const ActiveJob& active) { return &active == known.mapped(); });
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

absl::Status Cluster::DeleteJob(const std::string& id, absl::Time ended_by) {
  ASSIGN_OR_RETURN(const v1::Job job, GetJob(id));
  if (!IsFinal(job.state()) || FromProto(job.end_time()) > ended_by)
    return absl::FailedPreconditionError(absl::StrCat(id, " has not finished; cancel it first"));
  ASSIGN_OR_RETURN(const JobStore::Garbage garbage, store_.Delete(id));
  Erase(garbage, premises_);
  Dequeue(id);
  return absl::OkStatus();
}

std::vector<v1::Team> Cluster::ListTeams() const {
  std::map<std::string, int> busy;
  for (const auto& [name, team] : teams_.all()) busy[name] = 0;
  for (const ActiveJob& active : jobs_) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      for (const auto& part : attempt.parts()) busy[active.job.team()] += part.ranks_size();
    }
  }
  std::vector<v1::Team> teams;
  for (const auto& [name, slots] : busy)
    teams.emplace_back(teams_.Named(name)).set_busy_slots(slots);
  return teams;
}

absl::Status Cluster::SetTeam(const v1::Team& team) {
  RETURN_IF_ERROR(teams_.Set(team));
  Advance();
  return absl::OkStatus();
}

std::vector<v1::Worker> Cluster::Workers() {
  std::map<std::string_view, int> busy;
  for (const ActiveJob& active : jobs_) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      for (const auto& part : attempt.parts()) busy[part.lease_id()] += part.ranks_size();
    }
  }
  std::vector<v1::Worker> workers;
  for (WorkerView& view : Views())
    workers.emplace_back(std::move(view.worker)).set_busy_slots(busy[view.lease]);
  return workers;
}

bool Cluster::IsConnected(const std::string& name) {
  const Roster::Member* member = roster_.Named(name);
  return member != nullptr && member->stream != 0 && !member->removed;
}

absl::StatusOr<v1::Worker> Cluster::CordonWorker(const std::string& name) {
  return ChangeWorker(name, &Roster::Cordon);
}

absl::Status Cluster::RemoveWorker(const std::string& name) {
  Roster::Member* member = roster_.Named(name);
  if (member == nullptr && !roster_.Remembers(name)) return NoSuchWorker(name);
  if (member != nullptr && !DutiesOf(member->lease).empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("worker ", name, " has ranks; drain it first"));
  }
  if (member != nullptr && member->worker.version().empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "worker ", name, " is of release 0.1, and cannot be told to exit; stop its daemon first"));
  }
  RETURN_IF_ERROR(roster_.Forget(name));
  if (member != nullptr) member->removed = true;
  news_.insert(name);
  Advance();
  return absl::OkStatus();
}

absl::StatusOr<v1::Worker> Cluster::DrainWorker(const std::string& name) {
  return ChangeWorker(name, &Roster::Drain);
}

absl::StatusOr<v1::Worker> Cluster::UncordonWorker(const std::string& name) {
  if (IsConnected(name) || !roster_.Remembers(name)) return ChangeWorker(name, &Roster::Forget);
  RETURN_IF_ERROR(roster_.Forget(name));
  v1::Worker absent;
  absent.set_name(name);
  return absent;
}

absl::StatusOr<v1::Worker> Cluster::ChangeWorker(
    const std::string& name, absl::Status (Roster::*change)(const std::string&)) {
  if (!IsConnected(name)) return NoSuchWorker(name);
  RETURN_IF_ERROR((roster_.*change)(name));
  Advance();
  const std::vector<v1::Worker> workers = Workers();
  return *std::ranges::find(workers, name, &v1::Worker::name);
}

ActiveJob* Cluster::FindJob(const std::string& id) {
  const auto found = jobs_by_id_.find(id);
  return found == jobs_by_id_.end() ? nullptr : found->second;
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

}  // namespace lockstep
