#include "coordinator/api/visible_jobs.h"

#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/verdict/verdicts.h"

namespace lockstep {

absl::StatusOr<v1::Job> Catalogue::Find(const std::string& id) const {
  ASSIGN_OR_RETURN(v1::Job job, parts_.cluster.GetJob(id));
  if (!caller_.Sees(job.team())) return NoSuchJob(id);
  return job;
}

absl::StatusOr<v1::Job> Catalogue::Get(const std::string& id) const {
  ASSIGN_OR_RETURN(v1::Job job, Find(id));
  return Published(std::move(job));
}

absl::StatusOr<int> Catalogue::FindRun(const std::string& id, const std::string& run) const {
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  return lockstep::FindRun(job, run);
}

absl::StatusOr<JobStore::Page<v1::Job>> Catalogue::List(v1::ListJobsRequest filter, int64_t cursor,
                                                        int limit) const {
  if (!std::ranges::all_of(filter.states(), v1::State_IsValid))
    return BadInput("states has a value that this release does not know");
  if (filter.team().empty()) filter.set_team(caller_.team());
  if (!caller_.Sees(filter.team())) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token sees only the jobs of team ", caller_.team()));
  }
  ASSIGN_OR_RETURN(auto page, parts_.store.ListJobs(filter, cursor, limit));
  for (v1::Job& job : page.items) {
    // Why a run waits is not stored.
    if (!IsFinal(job.state())) job = Find(job.id()).value_or(job);
    job = Published(std::move(job));
  }
  return page;
}

absl::StatusOr<v1::Checkpoint> Catalogue::Checkpoint(
    const v1::GetCheckpointRequest& request) const {
  ASSIGN_OR_RETURN(const int run, FindRun(request.id(), request.run()));
  const auto step = request.has_step() ? std::optional(request.step()) : std::nullopt;
  ASSIGN_OR_RETURN(auto saved, parts_.store.GetCheckpoint(request.id(), run, step));
  if (saved && saved->summary.damage().empty()) return std::move(saved->manifest);
  return absl::FailedPreconditionError(
      absl::StrCat(saved ? "that checkpoint is damaged" : "the run has no checkpoint",
                   step && !saved ? absl::StrCat(" of step ", *step) : "",
                   "; `lockstep checkpoints` shows those that it has"));
}

absl::StatusOr<v1::MemoryProfile> Catalogue::Memory(const std::string& id, const std::string& run,
                                                    int stage) const {
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  ASSIGN_OR_RETURN(const int index, lockstep::FindRun(job, run));
  const int stages = MeshOf(job.runs(index)).pipeline();
  if (stage < 0 || stage >= stages)
    return BadInput("stage is ", stage, "; the run has stages 0 to ", stages - 1);
  ASSIGN_OR_RETURN(auto profile, parts_.store.GetMemory(id, index, stage));
  if (profile) return *std::move(profile);
  return absl::FailedPreconditionError(
      "the run has no memory records; it takes them in its last step");
}

absl::StatusOr<v1::Timeline> Catalogue::Timeline(const v1::GetTimelineRequest& request) const {
  ASSIGN_OR_RETURN(const int run, FindRun(request.id(), request.run()));
  ASSIGN_OR_RETURN(auto timeline, parts_.store.GetTimeline(request.id(), run, request.rank()));
  if (timeline) return *std::move(timeline);
  return absl::FailedPreconditionError(
      absl::StrCat("rank ", request.rank(), " has no profile; a job asks for one with ",
                   "`profile: {steps: [first, last]}`, and has it after the last of those"));
}

absl::StatusOr<v1::Distances> Catalogue::Distances(const std::string& id, const std::string& run,
                                                   bool of_twins) const {
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  ASSIGN_OR_RETURN(const int index, lockstep::FindRun(job, run));
  return DistancesOf(job, index, of_twins, parts_.store);
}

}  // namespace lockstep
