#include "coordinator/api/visible_jobs.h"

#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/verdict/comparison.h"
#include "coordinator/verdict/probes.h"

namespace lockstep {

absl::StatusOr<v1::Job> VisibleJobs::Find(const std::string& id) const {
  ASSIGN_OR_RETURN(v1::Job job, components_.cluster.GetJob(id));
  if (!caller_.MaySee(job.team())) return NoSuchJob(id);
  return job;
}

absl::StatusOr<v1::Job> VisibleJobs::Get(const std::string& id) const {
  ASSIGN_OR_RETURN(v1::Job job, Find(id));
  return PublicView(std::move(job));
}

absl::StatusOr<int> VisibleJobs::FindRun(const std::string& id, const std::string& run) const {
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  return lockstep::FindRun(job, run);
}

absl::StatusOr<ListPage<v1::Job>> VisibleJobs::List(v1::ListJobsRequest filter, int64_t cursor,
                                                    int limit) const {
  if (!std::ranges::all_of(filter.states(), v1::State_IsValid))
    return BadInput("states has a value that this release does not know");
  if (filter.team().empty()) filter.set_team(caller_.team());
  if (!caller_.MaySee(filter.team())) {
    return absl::PermissionDeniedError(
        absl::StrCat("the token sees only the jobs of team ", caller_.team()));
  }
  ASSIGN_OR_RETURN(auto page, components_.stores.jobs().List(filter, cursor, limit));
  for (v1::Job& job : page.items) {
    // The stored copy of an unfinished job lacks the reasons why its runs wait.
    if (!IsFinal(job.state())) job = Find(job.id()).value_or(job);
    job = PublicView(std::move(job));
  }
  return page;
}

absl::StatusOr<SavedCheckpoint> VisibleJobs::Checkpoint(
    const v1::GetCheckpointRequest& request) const {
  ASSIGN_OR_RETURN(const int run, FindRun(request.id(), request.run()));
  const auto step = request.has_step() ? std::optional(request.step()) : std::nullopt;
  ASSIGN_OR_RETURN(auto saved, components_.stores.checkpoints().Get(request.id(), run, step));
  if (saved && saved->summary.damage().empty()) {
    if (request.hold().empty()) return *std::move(saved);
    ASSIGN_OR_RETURN(const bool is_held, components_.files.holds().TakeCheckpoint(
                                             {caller_.team(), request.hold()}, *saved));
    if (is_held) return *std::move(saved);
    return Checkpoint(request);
  }
  return absl::FailedPreconditionError(
      absl::StrCat(saved ? "that checkpoint is damaged" : "the run has no checkpoint",
                   step && !saved ? absl::StrCat(" of step ", *step) : "",
                   "; `lockstep checkpoints` shows those that it has"));
}

absl::StatusOr<v1::MemoryProfile> VisibleJobs::Memory(const std::string& id, const std::string& run,
                                                      int stage) const {
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  ASSIGN_OR_RETURN(const int index, lockstep::FindRun(job, run));
  const int stages = MeshOf(job.runs(index)).pipeline();
  if (stage < 0 || stage >= stages)
    return BadInput("stage is ", stage, "; the run has stages 0 to ", stages - 1);
  ASSIGN_OR_RETURN(auto profile, components_.stores.results().GetMemory(id, index, stage));
  if (profile) return *std::move(profile);
  return absl::FailedPreconditionError(
      "the run has no memory records; it takes them in its last step");
}

absl::StatusOr<v1::Timeline> VisibleJobs::Timeline(const v1::GetTimelineRequest& request) const {
  ASSIGN_OR_RETURN(const int run, FindRun(request.id(), request.run()));
  ASSIGN_OR_RETURN(auto timeline,
                   components_.stores.results().GetTimeline(request.id(), run, request.rank()));
  if (timeline) return *std::move(timeline);
  return absl::FailedPreconditionError(
      absl::StrCat("rank ", request.rank(), " has no profile; a job asks for one with ",
                   "`profile: {steps: [first, last]}`, and has it after the last of those"));
}

absl::StatusOr<v1::Distances> VisibleJobs::Distances(const std::string& id, const std::string& run,
                                                     bool of_twins) const {
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  ASSIGN_OR_RETURN(const int index, lockstep::FindRun(job, run));
  return DistancesOf(job, index, of_twins, components_.stores);
}

}  // namespace lockstep
