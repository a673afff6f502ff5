#include "coordinator/api/submission.h"

#include "absl/time/clock.h"
#include "common/proto_time.h"
#include "common/spec/job_plan.h"
#include "common/status.h"
#include "coordinator/api/visible_jobs.h"
#include "coordinator/cluster/admission.h"
#include "coordinator/verdict/verdicts.h"

namespace lockstep {
namespace {

absl::Status CheckAllowed(const Caller& caller, const v1::Job& job, Parts& parts) {
  if (caller.team().empty()) return absl::OkStatus();
  const v1::Team team = parts.cluster->GetTeam(caller.team());
  for (const v1::Run& run : job.runs()) RETURN_IF_ERROR(CheckAllowance(team, run.spec()));
  return absl::OkStatus();
}

absl::Status FindInput(const Caller& caller, const std::string& digest, Parts& parts) {
  InputStore& inputs = parts.storage.inputs();
  if (!caller.team().empty()) RETURN_IF_ERROR(inputs.CheckOwner(caller.team(), digest));
  absl::Status found = inputs.files().Find(digest).status();
  if (!absl::IsNotFound(found)) return found;
  // The FileService has shards too, so a client does not upload an input that equals one.
  ASSIGN_OR_RETURN(const std::string folder, parts.store.FolderOfShard(digest, ""));
  return folder.empty() ? found : parts.storage.CopyToInputs(folder, digest);
}

// The job that the request would make, if the caller may have it.
absl::StatusOr<v1::Job> Vet(const Caller& caller, const v1::CreateJobRequest& request,
                            Parts& parts) {
  ASSIGN_OR_RETURN(v1::Job job, Admit(request));
  RETURN_IF_ERROR(CheckAllowed(caller, job, parts));
  for (const v1::InputFile& input : job.inputs())
    RETURN_IF_ERROR(MissingInput(input, FindInput(caller, input.digest(), parts)));
  return job;
}

}  // namespace

absl::StatusOr<v1::Job> CreateJobFor(const Caller& caller, v1::CreateJobRequest request,
                                     Parts& parts) {
  if (request.team().empty()) request.set_team(caller.team());
  if (!caller.Sees(request.team())) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token submits only for team ", caller.team()));
  }
  RETURN_IF_ERROR(Vet(caller, request, parts).status());
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(v1::Job job, parts.cluster->CreateJob(request, caller.token.name()));
  if (FromProto(job.create_time()) < start - absl::Microseconds(1)) return Published(job);
  for (const v1::InputFile& input : job.inputs())
    parts.storage.inputs().Redeem(caller.team(), input.digest());
  caller.Log("job_submitted", "job", job.id());
  return job;
}

absl::StatusOr<v1::Job> ResumeJobFor(const Caller& caller, const v1::ResumeJobRequest& request,
                                     Parts& parts) {
  ASSIGN_OR_RETURN(const v1::Job before, Catalogue(parts, caller).Find(request.id()));
  RETURN_IF_ERROR(CheckAllowed(caller, before, parts));
  ASSIGN_OR_RETURN(v1::Job job, parts.cluster->ResumeJob(request));
  caller.Log("job_resubmitted", "job", job.id());
  return Published(std::move(job));
}

absl::StatusOr<v1::Plan> PlanJobFor(const Caller& caller, const v1::PlanJobRequest& request,
                                    Parts& parts, absl::FunctionRef<bool()> is_wanted) {
  v1::CreateJobRequest creation;
  *creation.mutable_spec() = request.spec();
  *creation.mutable_inputs() = request.inputs();
  ASSIGN_OR_RETURN(const v1::Job job, Vet(caller, creation, parts));
  v1::Check check;
  for (const v1::Run& run : job.runs()) *check.add_runs() = run.spec();
  *check.mutable_inputs() = job.inputs();
  check.set_estimate(request.estimate());
  const auto should_wait = [&](const std::string& worker) {
    return is_wanted() && parts.cluster->IsConnected(worker);
  };
  while (true) {
    std::vector<v1::Worker> workers = parts.cluster->Workers();
    std::erase_if(workers, [&](const v1::Worker& worker) {
      return !request.worker().empty() && worker.name() != request.worker();
    });
    absl::StatusOr<v1::Plan> plan = parts.checks.Run(check, workers, should_wait);
    if (plan.ok()) plan->mutable_warnings()->MergeFrom(job.warnings());
    if (!absl::IsResourceExhausted(plan.status()) || !is_wanted()) return plan;
    absl::SleepFor(absl::Milliseconds(200));
  }
}

}  // namespace lockstep
