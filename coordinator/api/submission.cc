#include "coordinator/api/submission.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/proto_time.h"
#include "common/spec/job_plan.h"
#include "common/status.h"
#include "coordinator/api/visible_jobs.h"
#include "coordinator/cluster/admission.h"
#include "coordinator/verdict/probes.h"

namespace lockstep {
namespace {

absl::Status CheckAllowed(const Caller& caller, const v1::Job& job, Components& components) {
  if (caller.team().empty()) return absl::OkStatus();
  const v1::Team team = components.cluster->admin_requests().GetTeam(caller.team());
  for (const v1::Run& run : job.runs()) RETURN_IF_ERROR(CheckTeamLimits(team, run.spec()));
  return absl::OkStatus();
}

absl::Status FindInput(const Caller& caller, const std::string& digest, Components& components) {
  InputStore& inputs = components.files.inputs();
  if (!caller.team().empty()) RETURN_IF_ERROR(inputs.CheckOwner(caller.team(), digest));
  absl::Status found = inputs.files().Find(digest).status();
  if (!absl::IsNotFound(found)) return found;
  // The FileService finds shards too, so a client does not upload an input that equals a shard.
  ASSIGN_OR_RETURN(const std::string folder,
                   components.stores.checkpoints().FolderOfShard(digest, ""));
  return folder.empty() ? found : components.files.CopyToInputs(folder, digest);
}

// Returns the job that the request would make, if the caller may submit it.
absl::StatusOr<v1::Job> CheckSubmission(const Caller& caller, const v1::CreateJobRequest& request,
                                        Components& components) {
  ASSIGN_OR_RETURN(v1::Job job, AdmitNewJob(request));
  RETURN_IF_ERROR(CheckAllowed(caller, job, components));
  for (const v1::InputFile& input : job.inputs())
    RETURN_IF_ERROR(InputError(input, FindInput(caller, input.digest(), components)));
  return job;
}

JobChecks::Request CheckOf(const v1::Job& job) {
  JobChecks::Request request;
  for (const v1::Run& run : job.runs()) *request.check.add_runs() = run.spec();
  *request.check.mutable_inputs() = job.inputs();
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

// Has a worker check a new job, and returns the warnings that the job gets from that.
absl::StatusOr<std::vector<std::string>> CheckNewJob(const JobChecks::Request& check,
                                                     Components& components,
                                                     absl::FunctionRef<bool()> is_wanted) {
  // A repeat needs no check, as the cluster answers it with the job that the first request made.
  const auto is_repeat = [&] {
    return !check.key.empty() &&
           components.stores.jobs().FindByRequest(check.key).value_or(std::nullopt).has_value();
  };
  const absl::StatusOr<v1::Plan> plan =
      components.checks.Run(check, [&] { return is_wanted() && !is_repeat(); });
  if (plan.ok()) return std::vector<std::string>(plan->warnings().begin(), plan->warnings().end());
  if (absl::IsInvalidArgument(plan.status())) return plan.status();
  if (!is_wanted()) return absl::CancelledError("the call was cancelled");
  return std::vector{
      absl::StrCat("the job was queued unchecked, so a wrong file will fail it as it starts: ",
                   plan.status().message())};
}

}  // namespace

absl::StatusOr<v1::Job> CreateJobFor(const Caller& caller, v1::CreateJobRequest request,
                                     Components& components, absl::Time deadline,
                                     absl::FunctionRef<bool()> is_wanted) {
  if (request.team().empty()) request.set_team(caller.team());
  if (!caller.MaySee(request.team())) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token submits only for team ", caller.team()));
  }
  ASSIGN_OR_RETURN(const v1::Job admitted, CheckSubmission(caller, request, components));
  JobChecks::Request check = CheckOf(admitted);
  check.key = RequestKey(request);
  check.patience = PatienceUntil(deadline);
  // A repeat that arrives during the check waits until this call has stored its job.
  const absl::Cleanup end_turn = [&] { components.checks.EndTurn(check); };
  if (!request.is_checked()) {
    ASSIGN_OR_RETURN(const auto warnings, CheckNewJob(check, components, is_wanted));
    request.mutable_warnings()->Add(warnings.begin(), warnings.end());
  }
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(v1::Job job,
                   components.cluster->job_requests().Create(request, caller.token.name()));
  // An older job means that the request was a repeat, whose reservations have ended already.
  if (FromProto(job.create_time()) < start - absl::Microseconds(1)) return PublicView(job);
  for (const v1::InputFile& input : job.inputs())
    components.files.inputs().EndReservation(caller.team(), input.digest());
  caller.Log("job_submitted", "job", job.id());
  return job;
}

absl::StatusOr<v1::Job> ResumeJobFor(const Caller& caller, const v1::ResumeJobRequest& request,
                                     Components& components) {
  ASSIGN_OR_RETURN(const v1::Job before, VisibleJobs(components, caller).Find(request.id()));
  RETURN_IF_ERROR(CheckAllowed(caller, before, components));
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
  ASSIGN_OR_RETURN(const v1::Job job, CheckSubmission(caller, creation, components));
  JobChecks::Request check = CheckOf(job);
  check.check.set_estimate(request.estimate());
  ASSIGN_OR_RETURN(v1::Plan plan, components.checks.Run(check, is_wanted));
  plan.mutable_warnings()->MergeFrom(job.warnings());
  return plan;
}

}  // namespace lockstep
