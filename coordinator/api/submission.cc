#include "coordinator/api/submission.h"

#include <algorithm>
#include <list>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/daemon/chore.h"
#include "common/proto_time.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "coordinator/api/checkpoint_room.h"
#include "coordinator/api/visible_jobs.h"
#include "coordinator/cluster/admission.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/forks.h"
#include "coordinator/verdict/probes.h"

namespace lockstep {
namespace {

absl::Status CheckAllowed(const Caller& caller, const v1::Job& job, Components& components) {
  if (caller.team().empty()) return absl::OkStatus();
  const v1::Team team = components.cluster->admin_requests().GetTeam(caller.team());
  for (const v1::Run& run : job.runs()) RETURN_IF_ERROR(CheckTeamLimits(team, run.spec()));
  return absl::OkStatus();
}

// A job that the caller may submit. Its inputs are not removed while this exists.
struct Submission {
  v1::Job job;
  std::vector<std::string> input_names;
  std::list<InputStore::Pin> pins;
};

absl::Status PinInput(const Caller& caller, const std::string& digest, FileStore& files,
                      Submission& submission) {
  ASSIGN_OR_RETURN(const StoredFile file,
                   files.FindForJob(submission.job.team(), digest, !caller.team().empty()));
  submission.pins.emplace_back(files.inputs(), file.name);
  submission.input_names.push_back(file.name);
  // The FileService finds shards too, so a client does not upload an input that equals a shard.
  RETURN_IF_ERROR(files.KeepAsInput(file));
  return files.inputs().Find(file.name).status();
}

absl::StatusOr<Submission> CheckSubmission(const Caller& caller, absl::StatusOr<v1::Job> admitted,
                                           Components& components) {
  Submission submission;
  ASSIGN_OR_RETURN(submission.job, std::move(admitted));
  RETURN_IF_ERROR(CheckAllowed(caller, submission.job, components));
  for (const v1::InputFile& input : submission.job.inputs()) {
    RETURN_IF_ERROR(
        InputError(input, PinInput(caller, input.digest(), components.files, submission)));
  }
  return submission;
}

// The worker that runs the check fetches the inputs with the caller's rights. If an admin submits
// for a team, that team may read the inputs only once the job is stored.
JobChecks::Request CheckOf(const v1::Job& job, const Caller& caller) {
  JobChecks::Request request;
  for (const v1::Run& run : job.runs()) *request.check.add_runs() = run.spec();
  *request.check.mutable_inputs() = job.inputs();
  request.check.set_team(caller.team());
  request.workers.assign(job.rank_workers().begin(), job.rank_workers().end());
  if (!job.worker().empty()) request.workers = {job.worker()};
  return request;
}

// Returns how long CreateJob may wait for a check, and still store the job and answer in time.
absl::Duration PatienceUntil(absl::Time deadline) {
  // gRPC gives a call with no deadline the last time that the clock can show.
  if (deadline >= absl::FromChrono(std::chrono::system_clock::time_point::max()))
    return absl::Minutes(2);
  const absl::Duration left = deadline - absl::Now();
  return std::min(left * 0.75, left - absl::Seconds(1));
}

std::string UncheckedWarning(const absl::Status& cause) {
  return absl::StrCat("the job was queued unchecked, so a wrong file will fail it as it starts: ",
                      cause.message());
}

// Checks a new job, and adds the warnings that it gets from that to the request.
absl::Status CheckNewJob(const v1::Job& job, const JobChecks::Request& check,
                         Components& components, absl::FunctionRef<bool()> is_wanted,
                         v1::CreateJobRequest& request) {
  // A repeat needs no check, as the cluster answers it with the job that the first request made.
  const auto is_repeat = [&] {
    return !check.key.empty() &&
           components.stores.jobs().FindByRequest(check.key).value_or(std::nullopt).has_value();
  };
  if (!request.is_checked()) {
    const absl::StatusOr<v1::Plan> plan =
        components.checks.Run(check, [&] { return is_wanted() && !is_repeat(); });
    if (absl::IsInvalidArgument(plan.status())) return plan.status();
    if (plan.ok()) {
      request.mutable_warnings()->MergeFrom(plan->warnings());
      *request.mutable_checkpoint_bytes() = plan->checkpoint_bytes();
      *request.mutable_arithmetic() = plan->arithmetic();
    } else {
      if (!is_wanted()) return absl::CancelledError("the call was cancelled");
      request.add_warnings(UncheckedWarning(plan.status()));
    }
  }
  if (is_repeat()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto warnings,
                   CheckRoomForCheckpoints(job, request.checkpoint_bytes(), components));
  request.mutable_warnings()->Add(warnings.begin(), warnings.end());
  return absl::OkStatus();
}

// Has a worker compare the data roots with the job's record of them. If none does in time, the
// next attempt compares them.
absl::Status CheckRootFiles(const Caller& caller, const v1::Job& job,
                            const v1::ResumeJobRequest& request, Components& components,
                            absl::Time deadline, absl::FunctionRef<bool()> is_wanted) {
  if (job.root_files().empty() || request.allow_changed_data()) return absl::OkStatus();
  const v1::Job shown = PublicView(job);
  JobChecks::Request check = CheckOf(shown, caller);
  for (int run = 0; run < shown.runs_size(); ++run) {
    if (shown.runs(run).checkpoint_step() > 0)
      *check.check.mutable_runs(run) = WithoutInitialWeights(shown.runs(run).spec());
  }
  check.check.clear_inputs();
  *check.check.mutable_root_files() = job.root_files();
  if (!request.worker().empty() || !job.worker().empty()) check.workers.clear();
  if (!request.worker().empty()) check.workers = {request.worker()};
  check.patience = PatienceUntil(deadline);
  const absl::Status checked = components.checks.Run(check, is_wanted).status();
  if (absl::IsInvalidArgument(checked)) return absl::FailedPreconditionError(checked.message());
  return absl::IsCancelled(checked) ? checked : absl::OkStatus();
}

// A checkpoint has a copy of each written buffer for each micro-batch. A model has such buffers if
// the size of its checkpoint depends on `cut.data`, so a worker works that size out for the
// parent's cut too.
absl::Status CheckCutOfFork(const v1::JobSpec& parent, const JobChecks::Request& check,
                            const v1::Plan& plan, Components& components,
                            absl::FunctionRef<bool()> is_wanted) {
  for (int run = 0; run < std::min(check.check.runs_size(), plan.checkpoint_bytes_size()); ++run) {
    v1::JobSpec spec = check.check.runs(run);
    if (spec.cut().data() == parent.cut().data()) continue;
    spec.set_batch_size(parent.batch_size());
    spec.mutable_cut()->set_data(parent.cut().data());
    *spec.mutable_batch_norm() = parent.batch_norm();
    *spec.mutable_mesh() = WithAllAxes({});
    spec.clear_micro_batch_size();
    spec.clear_validation();
    JobChecks::Request other = check;
    other.key.clear();
    other.check.clear_estimate();
    other.check.clear_runs();
    *other.check.add_runs() = spec;
    ASSIGN_OR_RETURN(const v1::Plan sizes, components.checks.Run(other, is_wanted));
    if (std::ranges::count(sizes.checkpoint_bytes(), plan.checkpoint_bytes(run)) > 0) continue;
    return BadInput("cut.data cannot change from ", parent.cut().data(), " to ",
                    check.check.runs(run).cut().data(),
                    " in this fork, as the checkpoint has a copy of the model's buffers, such as "
                    "running means, for each micro-batch");
  }
  return absl::OkStatus();
}

// Has a worker check a fork against its files, and completes the job with what it finds.
absl::Status CheckFork(const v1::JobSpec& parent, JobChecks::Request check, Components& components,
                       absl::FunctionRef<bool()> is_wanted, Fork& fork) {
  v1::Job& job = fork.job;
  bool has_epochs = false;
  bool has_new_cut = false;
  for (v1::JobSpec& run : *check.check.mutable_runs()) {
    has_epochs = has_epochs || run.has_epochs();
    has_new_cut = has_new_cut || run.cut().data() != parent.cut().data();
    run = WithoutInitialWeights(run);
    // The check tries step 1, which a fork's offset may put before the first sample.
    run.mutable_data()->clear_offset();
  }
  check.check.set_estimate(has_epochs);
  *check.check.mutable_root_files() = job.root_files();
  absl::StatusOr<v1::Plan> plan = components.checks.Run(check, is_wanted);
  if (absl::IsInvalidArgument(plan.status()) || absl::IsCancelled(plan.status()))
    return plan.status();
  if (!plan.ok() && (has_epochs || has_new_cut)) {
    return absl::FailedPreconditionError(
        absl::StrCat("a fork with epochs or another cut.data needs a worker's check, but ",
                     plan.status().message()));
  }
  if (!plan.ok()) {
    job.add_warnings(UncheckedWarning(plan.status()));
    plan = v1::Plan();
  }
  RETURN_IF_ERROR(CheckCutOfFork(parent, check, *plan, components, is_wanted));
  job.mutable_warnings()->MergeFrom(plan->warnings());
  RETURN_IF_ERROR(FinishFork(parent, *plan, fork));
  ASSIGN_OR_RETURN(const auto warnings,
                   CheckRoomForCheckpoints(job, plan->checkpoint_bytes(), components));
  job.mutable_warnings()->Add(warnings.begin(), warnings.end());
  return absl::OkStatus();
}

// The team of the parent may be unknown by the time of a repeat, so the key has that of the caller.
std::string KeyOfFork(const Caller& caller, const v1::ForkJobRequest& request) {
  v1::CreateJobRequest creation;
  creation.set_team(caller.team());
  creation.set_request_id(request.request_id());
  return RequestKey(creation);
}

}  // namespace

absl::StatusOr<v1::Job> ForkJobFor(const Caller& caller, const v1::ForkJobRequest& request,
                                   Components& components, absl::Time deadline,
                                   absl::FunctionRef<bool()> is_wanted) {
  // A repeat that arrives during the check waits until the first call has stored its job.
  JobChecks::Request turn;
  turn.key = KeyOfFork(caller, request);
  const absl::Cleanup end_turn = [&] { components.checks.EndTurn(turn); };
  while (!components.checks.TakeTurn(turn, absl::Seconds(1))) {
    if (!is_wanted()) return absl::CancelledError("the call was cancelled");
  }
  ASSIGN_OR_RETURN(const auto earlier, components.stores.jobs().FindByRequest(turn.key));
  if (earlier && caller.MaySee(earlier->team()) && IsRepeat(request, *earlier)) return *earlier;
  if (earlier)
    return absl::AlreadyExistsError("this request_id made a different job; use a new one");

  const VisibleJobs jobs(components, caller);
  ASSIGN_OR_RETURN(const v1::Job parent, jobs.Find(request.id()));
  ASSIGN_OR_RETURN(const int run, FindRun(parent, request.run()));
  // The parent may drop the checkpoint, or be deleted, while the fork is checked.
  Holds& holds = components.files.holds();
  const Holds::Id hold = {caller.team(), "fork-" + RandomHex()};
  const absl::Cleanup release = [&] { holds.End(hold).IgnoreError(); };
  const Chore renewer(holds.duration() / 4, [&] { holds.Renew(hold).IgnoreError(); });
  v1::GetCheckpointRequest wanted;
  wanted.set_id(request.id());
  wanted.set_run(request.run());
  wanted.set_hold(hold.name);
  if (request.has_step()) wanted.set_step(request.step());
  ASSIGN_OR_RETURN(const SavedCheckpoint saved, jobs.Checkpoint(wanted));

  ASSIGN_OR_RETURN(Fork fork, AdmitFork(request, parent, run, saved));
  ASSIGN_OR_RETURN(const Submission submission, CheckSubmission(caller, fork.job, components));
  JobChecks::Request check = CheckOf(fork.job, caller);
  check.patience = PatienceUntil(deadline);
  RETURN_IF_ERROR(CheckFork(parent.runs(run).spec(), check, components, is_wanted, fork));
  ASSIGN_OR_RETURN(v1::Job job, components.cluster->job_requests().CreateFork(
                                    fork, turn.key, caller.token.name(), submission.input_names));
  // Only the files that were uploaded for this request have a reservation of its own.
  for (int index = 0; index < job.inputs_size(); ++index) {
    if (std::ranges::count(request.inputs(), job.inputs(index).digest(), &v1::InputFile::digest) >
        0)
      components.files.inputs().EndReservation(caller.team(), submission.input_names[index]);
  }
  caller.Log("job_forked", "job", job.id());
  return job;
}

absl::StatusOr<v1::Job> CreateJobFor(const Caller& caller, v1::CreateJobRequest request,
                                     Components& components, absl::Time deadline,
                                     absl::FunctionRef<bool()> is_wanted) {
  if (request.team().empty()) request.set_team(caller.team());
  if (!caller.MaySee(request.team())) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token submits only for team ", caller.team()));
  }
  ASSIGN_OR_RETURN(const Submission submission,
                   CheckSubmission(caller, AdmitNewJob(request), components));
  JobChecks::Request check = CheckOf(submission.job, caller);
  check.key = RequestKey(request);
  check.patience = PatienceUntil(deadline);
  // A repeat that arrives during the check waits until this call has stored its job.
  const absl::Cleanup end_turn = [&] { components.checks.EndTurn(check); };
  RETURN_IF_ERROR(CheckNewJob(submission.job, check, components, is_wanted, request));

  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(v1::Job job, components.cluster->job_requests().Create(
                                    request, caller.token.name(), submission.input_names));
  // An older job means that the request was a repeat, whose reservations have ended already.
  if (FromProto(job.create_time()) < start - absl::Microseconds(1)) return PublicView(job);
  for (const std::string& name : submission.input_names)
    components.files.inputs().EndReservation(caller.team(), name);
  caller.Log("job_submitted", "job", job.id());
  return job;
}

absl::StatusOr<v1::Job> ResumeJobFor(const Caller& caller, const v1::ResumeJobRequest& request,
                                     Components& components, absl::Time deadline,
                                     absl::FunctionRef<bool()> is_wanted) {
  ASSIGN_OR_RETURN(const v1::Job before, VisibleJobs(components, caller).Find(request.id()));
  RETURN_IF_ERROR(CheckAllowed(caller, before, components));
  if (IsFinal(before.state())) {
    RETURN_IF_ERROR(CheckResumable(before, components.stores.checkpoints()));
    RETURN_IF_ERROR(CheckRootFiles(caller, before, request, components, deadline, is_wanted));
  }
  ASSIGN_OR_RETURN(v1::Job job, components.cluster->job_requests().Resume(request));
  caller.Log("job_resubmitted", "job", job.id());
  return PublicView(std::move(job));
}

absl::StatusOr<v1::Plan> PlanJobFor(const Caller& caller, const v1::PlanJobRequest& request,
                                    Components& components, absl::FunctionRef<bool()> is_wanted) {
  v1::CreateJobRequest creation;
  *creation.mutable_spec() = request.spec();
  *creation.mutable_inputs() = request.inputs();
  creation.set_worker(request.worker());
  creation.set_team(caller.team());
  ASSIGN_OR_RETURN(const Submission submission,
                   CheckSubmission(caller, AdmitNewJob(creation), components));
  const v1::Job& job = submission.job;
  JobChecks::Request check = CheckOf(job, caller);
  check.check.set_estimate(request.estimate());
  ASSIGN_OR_RETURN(v1::Plan plan, components.checks.Run(check, is_wanted));
  plan.mutable_warnings()->MergeFrom(job.warnings());
  return plan;
}

}  // namespace lockstep
