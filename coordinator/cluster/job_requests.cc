#include "coordinator/cluster/job_requests.h"

#include <algorithm>

#include "common/proto_time.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "coordinator/cluster/admission.h"
#include "coordinator/cluster/attempts.h"
#include "coordinator/cluster/dispatch.h"
#include "coordinator/cluster/judging.h"
#include "coordinator/cluster/reconcile.h"

namespace lockstep {
namespace {

bool HasRunThatStoppedEarly(const v1::Job& job) {
  return job.state() == v1::SUCCEEDED && std::ranges::any_of(job.runs(), [&](const v1::Run& run) {
           return !run.has_probe() && WasStoppedEarly(job, run);
         });
}

}  // namespace

absl::StatusOr<v1::Job> JobRequests::Create(const v1::CreateJobRequest& request,
                                            const std::string& submitter,
                                            std::span<const std::string> input_names) {
  ASSIGN_OR_RETURN(const auto earlier, state_.stores.jobs().FindByRequest(RequestKey(request)));
  if (earlier && IsRepeat(request, *earlier)) return *earlier;
  if (earlier) {
    return absl::AlreadyExistsError(
        absl::StrCat("this request_id made the different job ", earlier->id(), "; use a new one"));
  }
  ASSIGN_OR_RETURN(v1::Job job, AdmitNewJob(request));
  ASSIGN_OR_RETURN(ActiveJob active, Activate(std::move(job), submitter));
  RETURN_IF_ERROR(state_.stores.jobs().Insert(active, RequestKey(request), input_names));
  job = active.job;
  Enqueue(std::move(active));
  return job;
}

absl::StatusOr<v1::Job> JobRequests::CreateFork(const Fork& fork, const std::string& key,
                                                const std::string& submitter,
                                                std::span<const std::string> input_names) {
  ASSIGN_OR_RETURN(ActiveJob active, Activate(fork.job, submitter));
  RETURN_IF_ERROR(state_.stores.InsertFork(active, key, input_names, fork.starts));
  v1::Job job = active.job;
  Enqueue(std::move(active));
  return job;
}

absl::StatusOr<ActiveJob> JobRequests::Activate(v1::Job job, const std::string& submitter) {
  RETURN_IF_ERROR(CheckConfinement(job));
  RETURN_IF_ERROR(CheckBacklog(job.team()));
  job.set_submitter(submitter);
  job.set_id("j-" + state_.environment.NewId());
  ActiveJob active = {job};
  active.record.set_turn(state_.queue.NextTurn());
  active.AddEvent(v1::Event::JOB_QUEUED,
                  absl::StrCat("with seed ", job.seed(),
                               job.has_origin() ? ", as " + OriginText(job.origin()) : ""));
  return active;
}

absl::StatusOr<v1::Job> JobRequests::Resume(const v1::ResumeJobRequest& request) {
  // A finished job is still in the queue if it could not be saved.
  const ActiveJob* queued = state_.queue.Find(request.id());
  ASSIGN_OR_RETURN(ActiveJob active,
                   queued != nullptr ? *queued : state_.stores.jobs().Get(request.id()));
  if (!request.request_id().empty() && request.request_id() == active.record.resume_request_id())
    return active.job;
  if (!IsFinal(active.job.state())) {
    return absl::FailedPreconditionError(
        absl::StrCat(request.id(), " has not finished; watch it, or cancel it first"));
  }
  // Otherwise the same verdicts would stop the same runs at once.
  if (HasRunThatStoppedEarly(active.job)) active.record.set_ignores_stop_early(true);
  ASSIGN_OR_RETURN(active.job, AdmitResumedJob(active.job, request));
  RETURN_IF_ERROR(CheckConfinement(active.job));
  RETURN_IF_ERROR(CheckBacklog(active.job.team()));
  active.record.set_turn(state_.queue.NextTurn());
  active.record.set_resume_request_id(request.request_id());
  if (request.allow_other_numerics()) active.record.set_mixes_numerics(true);
  active.AddEvent(
      v1::Event::JOB_RESUMED,
      absl::StrCat(request.has_steps() ? absl::StrCat("to step ", request.steps()) : "to its end",
                   request.has_mesh() ? " with " + MeshText(request.mesh()) : "",
                   request.allow_other_numerics() ? ", under any numerics" : "",
                   request.allow_changed_data() ? ", with any data" : ""));
  RequestVerdicts(state_, active);
  RETURN_IF_ERROR(state_.stores.jobs().Save(active));
  Dequeue(request.id());
  v1::Job job = active.job;
  Enqueue(std::move(active));
  return job;
}

absl::StatusOr<v1::Job> JobRequests::Get(const std::string& id) {
  if (const ActiveJob* active = state_.queue.Find(id)) return active->job;
  ASSIGN_OR_RETURN(ActiveJob stored, state_.stores.jobs().Get(id));
  return std::move(stored.job);
}

absl::StatusOr<v1::Job> JobRequests::Cancel(const std::string& id) {
  ActiveJob* active = state_.queue.Find(id);
  if (active != nullptr && !active->stopping() && !IsFinal(active->job.state())) {
    active->job.set_cancel_requested(true);
    active->is_dirty = true;
    Reconcile(state_);
  }
  return Get(id);
}

absl::Status JobRequests::Delete(const std::string& id, absl::Time ended_by) {
  ASSIGN_OR_RETURN(const v1::Job job, Get(id));
  if (!IsFinal(job.state()) || FromProto(job.end_time()) > ended_by)
    return absl::FailedPreconditionError(absl::StrCat(id, " has not finished; cancel it first"));
  RETURN_IF_ERROR(state_.stores.jobs().MarkDeleted(id));
  Dequeue(id);
  return absl::OkStatus();
}

absl::Status JobRequests::CheckConfinement(const v1::Job& job) {
  if (job.worker().empty()) return absl::OkStatus();
  const Lease* lease = state_.leases.FindByName(job.worker());
  if (lease == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("no worker named ", job.worker(), " is connected"));
  }
  for (const v1::Run& run : job.runs()) {
    const std::string& offered = NumericsOf(run.spec(), lease->worker);
    if (run.numerics().empty() || run.numerics() == offered) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "the job was trained under the numerics \"", run.numerics(), "\", and this worker has \"",
        offered, "\"; to go on with other bits, give --allow-other-numerics"));
  }
  return absl::OkStatus();
}

absl::Status JobRequests::CheckBacklog(const std::string& team) const {
  constexpr int kMaxUnfinished = 10'000;
  const auto is_theirs = [&](const ActiveJob& active) { return active.job.team() == team; };
  if (std::ranges::count_if(state_.queue.jobs(), is_theirs) < kMaxUnfinished)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "team ", team, " has ", kMaxUnfinished, " unfinished jobs; wait for some, or cancel them"));
}

void JobRequests::Enqueue(ActiveJob active) {
  state_.queue.Insert(std::move(active)).needs_notification = true;
  Reconcile(state_);
}

void JobRequests::Dequeue(const std::string& id) {
  state_.changed.insert(id);
  state_.queue.Remove(id);
}

}  // namespace lockstep
