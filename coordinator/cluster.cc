#include "coordinator/cluster.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/log/log.h"
#include "absl/strings/str_join.h"
#include "common/job_state.h"
#include "common/lease.h"
#include "common/run_spec.h"
#include "common/status.h"
#include "coordinator/admission.h"
#include "coordinator/results.h"
#include "google/protobuf/util/time_util.h"

namespace lockstep {
namespace {

constexpr int kMaxSlots = 4096;

Demand DemandOf(const v1::Job& job, const v1::Run& run) {
  Demand demand;
  demand.ranks = RankCount(run.spec().mesh());
  demand.device = run.spec().device();
  demand.worker = job.worker();
  for (const v1::Run& other : job.runs()) {
    if (other.spec().device() != demand.device) continue;
    demand.largest_ranks = std::max(demand.largest_ranks, RankCount(other.spec().mesh()));
    if (!other.numerics().empty()) demand.numerics = other.numerics();
  }
  return demand;
}

void Finish(v1::Job& job, v1::State state) {
  job.set_state(state);
  *job.mutable_end_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  for (v1::Run& run : *job.mutable_runs()) {
    run.clear_waiting_reason();
    if (!IsFinal(run.state())) run.set_state(v1::CANCELLED);
    if (state == v1::SUCCEEDED) job.set_verdict(std::max(job.verdict(), run.verdict()));
  }
  LOG(INFO) << job.id() << " " << v1::State_Name(state) << " " << job.error();
}

void TakeProgress(const v1::Report& report, v1::Run& run) {
  if (report.has_steps()) run.mutable_spec()->set_steps(report.steps());
  if (!report.metrics().empty()) {
    *run.mutable_latest() = *report.metrics().rbegin();
    run.set_step(run.latest().step());
  }
  if (report.has_fingerprint()) {
    run.set_fingerprint(absl::StrCat(absl::Hex(report.fingerprint(), absl::kZeroPad16)));
  }
  for (const int64_t peak : report.peak_memory_bytes()) {
    run.set_peak_memory_bytes(std::max(run.peak_memory_bytes(), peak));
  }
  for (const int64_t peak : report.peak_tensor_bytes()) {
    run.set_peak_tensor_bytes(std::max(run.peak_tensor_bytes(), peak));
  }
}

}  // namespace

void Cluster::ActiveJob::Fail(int run, std::string_view cause) {
  if (stopping()) return;
  job.mutable_runs(run)->set_state(v1::FAILED);
  job.set_error(job.runs_size() == 1 ? std::string(cause)
                                     : absl::StrCat("run ", job.runs(run).name(), ": ", cause));
}

std::vector<int> Cluster::Member::FreeSlots() const {
  std::vector<int> free(worker.slots());
  std::iota(free.begin(), free.end(), 0);
  for (const auto& [id, assignment] : assignments) {
    for (const v1::Assignment::Rank& rank : assignment.ranks()) std::erase(free, rank.slot());
  }
  return free;
}

absl::Status Cluster::Recover() {
  ASSIGN_OR_RETURN(std::vector<v1::Job> unfinished, store_.Unfinished());
  const absl::MutexLock lock(mutex_);
  for (v1::Job& job : unfinished) {
    const bool lost = job.state() == v1::RUNNING || !job.worker().empty();
    if (lost && job.error().empty()) {
      job.set_error("the coordinator stopped before the job had finished; submit it again");
    }
    jobs_.push_back({.job = std::move(job)});
  }
  Advance();
  return absl::OkStatus();
}

absl::StatusOr<v1::Job> Cluster::CreateJob(const v1::CreateJobRequest& request) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const auto earlier, store_.FindByRequest(request.request_id()));
  if (earlier && IsRepeat(request, *earlier)) return *earlier;
  if (earlier) {
    return absl::AlreadyExistsError(
        absl::StrCat("this request_id made the different job ", earlier->id(), "; use a new one"));
  }
  ASSIGN_OR_RETURN(v1::Job job, Admit(request, files_));
  const auto is_wanted = [&](const auto& entry) {
    return entry.second.worker.name() == job.worker();
  };
  if (!job.worker().empty() && std::ranges::none_of(members_, is_wanted)) {
    return absl::FailedPreconditionError(
        absl::StrCat("no worker named ", job.worker(), " is connected"));
  }
  RETURN_IF_ERROR(store_.Insert(job, request.request_id()));
  LOG(INFO) << job.id() << " queued";
  jobs_.push_back({.job = job});
  Advance();
  return job;
}

absl::StatusOr<v1::Job> Cluster::GetJob(const std::string& id) {
  const absl::MutexLock lock(mutex_);
  if (const ActiveJob* active = FindJob(id)) return active->job;
  return store_.Get(id);
}

absl::StatusOr<v1::Job> Cluster::CancelJob(const std::string& id) {
  {
    const absl::MutexLock lock(mutex_);
    if (ActiveJob* active = FindJob(id); active != nullptr && !active->stopping()) {
      active->cancelled = true;
      Advance();
    }
  }
  return GetJob(id);
}

absl::Status Cluster::DeleteJob(const std::string& id) {
  const absl::MutexLock lock(mutex_);
  if (const ActiveJob* active = FindJob(id); active != nullptr && !IsFinal(active->job.state())) {
    return absl::FailedPreconditionError(absl::StrCat(id, " has not finished; cancel it first"));
  }
  RETURN_IF_ERROR(store_.Get(id).status());
  ASSIGN_OR_RETURN(const std::vector<std::string> unused, store_.Delete(id));
  for (const std::string& digest : unused) files_.Erase(digest);
  jobs_.remove_if([&](const ActiveJob& active) { return active.job.id() == id; });
  return absl::OkStatus();
}

std::vector<v1::Worker> Cluster::Workers() {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::Worker> workers;
  for (const auto& [lease, member] : members_) {
    const auto free = static_cast<int>(member.FreeSlots().size());
    workers.emplace_back(member.worker).set_busy_slots(member.worker.slots() - free);
  }
  std::ranges::sort(workers, {}, &v1::Worker::name);
  return workers;
}

absl::StatusOr<std::string> Cluster::Join(const v1::Worker& worker, absl::Time now) {
  if (worker.name().empty() || worker.slots() < 1 || worker.slots() > kMaxSlots ||
      (worker.device() != v1::CPU && worker.device() != v1::CUDA)) {
    return BadInput("a worker needs a name, a device and 1 to ", kMaxSlots, " slots");
  }
  const absl::MutexLock lock(mutex_);
  for (const auto& [lease, member] : members_) {
    if (member.worker.name() == worker.name()) {
      return absl::AlreadyExistsError(absl::StrCat(
          "a worker named ", worker.name(), " is connected already; give this one another --name"));
    }
  }
  std::string lease = RandomHex();
  members_[lease] = {.worker = worker, .heard = now, .assignments = {}};
  LOG(INFO) << "worker " << worker.name() << " joined with " << worker.slots() << " slots";
  Advance();
  return lease;
}

absl::Status Cluster::Heartbeat(const std::string& lease, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Member * member, FindMember(lease));
  member->heard = now;
  return absl::OkStatus();
}

void Cluster::Leave(const std::string& lease, std::string_view how) {
  const absl::MutexLock lock(mutex_);
  if (members_.contains(lease)) Remove(lease, how);
}

void Cluster::ExpireLeases(absl::Time now) {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> expired;
  for (const auto& [lease, member] : members_) {
    if (now - member.heard > kLease) expired.push_back(lease);
  }
  for (const std::string& lease : expired) {
    Remove(lease, absl::StrCat("sent no heartbeat for ", absl::FormatDuration(kLease)));
  }
}

absl::StatusOr<v1::RegisterResponse> Cluster::Assignments(const std::string& lease) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const Member* member, FindMember(lease));
  v1::RegisterResponse response;
  response.set_lease_id(lease);
  for (const auto& [id, assignment] : member->assignments) {
    v1::Assignment& copy = *response.add_assignments() = assignment;
    copy.set_stop(attempts_.at(id).owner->stopping());
  }
  return response;
}

absl::Status Cluster::Report(const v1::ReportAttemptRequest& request) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Member * member, FindMember(request.lease_id()));
  if (!member->assignments.contains(request.attempt_id())) {
    return absl::AbortedError(absl::StrCat("attempt ", request.attempt_id(), " is over"));
  }
  Attempt& attempt = attempts_.at(request.attempt_id());
  ActiveJob& active = *attempt.owner;
  const v1::Report& report = request.report();
  TakeProgress(report, *active.job.mutable_runs(attempt.run));
  attempt.checkpoint.MergeFrom(report.checkpoint());
  if (!report.failures().empty()) active.Fail(attempt.run, report.failures(0));
  if (const absl::Status stored = store_.Record(active.job, attempt.run, report); !stored.ok()) {
    active.Fail(attempt.run, stored.message());
  }
  if (report.released()) {
    Release(*member, request.attempt_id());
    Advance();
  } else {
    Announce();
  }
  return absl::OkStatus();
}

uint64_t Cluster::AwaitChange(uint64_t seen, absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  if (version_ == seen) changed_.WaitWithTimeout(&mutex_, timeout);
  return version_;
}

Cluster::ActiveJob* Cluster::FindJob(const std::string& id) {
  for (ActiveJob& active : jobs_) {
    if (active.job.id() == id) return &active;
  }
  return nullptr;
}

absl::StatusOr<Cluster::Member*> Cluster::FindMember(const std::string& lease) {
  const auto found = members_.find(lease);
  if (found == members_.end()) return absl::AbortedError("the worker's lease has ended");
  return &found->second;
}

void Cluster::Remove(const std::string& lease, std::string_view how) {
  Member member = std::move(members_.extract(lease).mapped());
  const std::string event = absl::StrCat("worker ", member.worker.name(), " ", how);
  LOG(INFO) << event;
  while (!member.assignments.empty()) {
    const auto [id, assignment] = *member.assignments.begin();
    std::vector<int> ranks;
    for (const v1::Assignment::Rank& rank : assignment.ranks()) ranks.push_back(rank.rank());
    const Attempt& attempt = attempts_.at(id);
    attempt.owner->Fail(attempt.run, absl::StrCat(event, ", and with it went rank ",
                                                  absl::StrJoin(ranks, ", rank ")));
    Release(member, id);
  }
  for (ActiveJob& active : jobs_) {
    if (active.job.worker() != member.worker.name()) continue;
    for (int run = 0; run < active.job.runs_size(); ++run) {
      if (active.job.runs(run).state() == v1::QUEUED) active.Fail(run, event);
    }
  }
  Advance();
}

void Cluster::Release(Member& member, const std::string& attempt_id) {
  member.assignments.erase(attempt_id);
  Attempt& attempt = attempts_.at(attempt_id);
  if (--attempt.unreleased_workers > 0) return;
  ActiveJob& active = *attempt.owner;
  if (!active.stopping()) {
    absl::Status status = CompleteRun(active.job, attempt.run, attempt.checkpoint, store_, files_);
    if (status.ok()) status = store_.Update(active.job);
    if (!status.ok()) active.Fail(attempt.run, status.message());
  }
  --active.attempts;
  rendezvous_.Close(attempt_id);
  attempts_.erase(attempt_id);
}

void Cluster::Advance() {
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    ActiveJob& active = *next;
    v1::Job& job = active.job;
    const bool changed = !active.stopping() && PlaceRuns(active);
    const bool all_succeeded = std::ranges::all_of(
        job.runs(), [](const v1::Run& run) { return run.state() == v1::SUCCEEDED; });
    if (!IsFinal(job.state()) && active.attempts == 0 && (active.stopping() || all_succeeded)) {
      Finish(job, active.cancelled    ? v1::CANCELLED
                  : active.stopping() ? v1::FAILED
                                      : v1::SUCCEEDED);
    }
    // A final state that cannot be stored stays in memory, where watchers see it, until it can.
    const bool is_final = IsFinal(job.state());
    const absl::Status stored = changed || is_final ? store_.Update(job) : absl::OkStatus();
    LOG_IF(ERROR, !stored.ok()) << stored.message();
    next = is_final && stored.ok() ? jobs_.erase(next) : std::next(next);
  }
  Announce();
}

bool Cluster::PlaceRuns(ActiveJob& active) {
  bool changed = false;
  for (int index = 0; index < active.job.runs_size(); ++index) {
    v1::Run& run = *active.job.mutable_runs(index);
    if (run.state() != v1::QUEUED) continue;
    std::vector<Member*> members;
    for (auto& [lease, member] : members_) members.push_back(&member);
    std::ranges::sort(members, {}, [](const Member* member) { return member->worker.name(); });
    std::vector<WorkerView> views;
    views.reserve(members.size());
    for (const Member* member : members) views.push_back({member->worker, member->FreeSlots()});

    const Placement placement = Place(DemandOf(active.job, run), views);
    changed = changed || !placement.slots.empty() || run.waiting_reason() != placement.reason;
    run.set_waiting_reason(placement.reason);
    if (!placement.slots.empty()) StartAttempt(active, index, placement, members);
  }
  return changed;
}

void Cluster::StartAttempt(ActiveJob& active, int index, const Placement& placement,
                           const std::vector<Member*>& members) {
  v1::Job& job = active.job;
  v1::Run& run = *job.mutable_runs(index);
  const v1::Worker& first = members[placement.slots[0].worker]->worker;
  if (!run.spec().device()) {
    for (v1::Run& other : *job.mutable_runs()) {
      if (!other.spec().device()) other.mutable_spec()->set_device(first.device());
    }
  }
  job.set_state(v1::RUNNING);
  run.set_state(v1::RUNNING);
  run.set_attempts(run.attempts() + 1);
  run.set_numerics(first.numerics());

  std::set<size_t> workers;
  for (const Placement::Slot& slot : placement.slots) workers.insert(slot.worker);
  const bool spans_workers = workers.size() > 1;
  const std::string id = "a-" + RandomHex();
  for (const size_t worker : workers) {
    v1::Assignment& assignment = members[worker]->assignments[id];
    assignment.set_attempt_id(id);
    *assignment.mutable_spec() = run.spec();
    for (const InputPath& wanted : InputPaths(run.spec())) {
      for (const v1::InputFile& input : job.inputs()) {
        if (input.path() == wanted.path) *assignment.add_inputs() = input;
      }
    }
    assignment.set_served_rendezvous(spans_workers);
    assignment.set_address(spans_workers ? members[worker]->worker.address() : "127.0.0.1");
    assignment.set_observe(job.runs_size() > 1);
  }
  for (const Placement::Slot& slot : placement.slots) {
    v1::Assignment::Rank& rank = *members[slot.worker]->assignments[id].add_ranks();
    rank.set_rank(run.rank_workers_size());
    rank.set_slot(slot.slot);
    run.add_rank_workers(members[slot.worker]->worker.name());
  }
  if (spans_workers) rendezvous_.Open(id);
  attempts_[id] = {&active, index, static_cast<int>(workers.size()), {}};
  ++active.attempts;
  LOG(INFO) << job.id() << " run " << run.name() << " placed as " << id;
}

void Cluster::Announce() {
  ++version_;
  changed_.SignalAll();
}

}  // namespace lockstep
