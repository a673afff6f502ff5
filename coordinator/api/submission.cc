#include "coordinator/api/submission.h"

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

}  // namespace

absl::StatusOr<v1::Job> CreateJobFor(const Caller& caller, v1::CreateJobRequest request,
                                     Components& components) {
  if (request.team().empty()) request.set_team(caller.team());
  if (!caller.MaySee(request.team())) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token submits only for team ", caller.team()));
  }
  RETURN_IF_ERROR(CheckSubmission(caller, request, components).status());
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
  ASSIGN_OR_RETURN(const v1::Job job, CheckSubmission(caller, creation, components));
  v1::Check check;
  for (const v1::Run& run : job.runs()) *check.add_runs() = run.spec();
  *check.mutable_inputs() = job.inputs();
  check.set_estimate(request.estimate());
  const auto should_wait = [&](const std::string& worker) {
    return is_wanted() && components.cluster->admin_requests().IsConnected(worker);
  };
  while (true) {
    std::vector<v1::Worker> workers = components.cluster->admin_requests().ListWorkers();
    std::erase_if(workers, [&](const v1::Worker& worker) {
      return !request.worker().empty() && worker.name() != request.worker();
    });
    absl::StatusOr<v1::Plan> plan = components.checks.Run(check, workers, should_wait);
    if (plan.ok()) plan->mutable_warnings()->MergeFrom(job.warnings());
    if (!absl::IsResourceExhausted(plan.status()) || !is_wanted()) return plan;
    absl::SleepFor(absl::Milliseconds(200));
  }
}

}  // namespace lockstep
