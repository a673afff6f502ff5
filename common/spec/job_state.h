// Questions about a Job that both the client and the coordinator ask.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

inline bool IsFinal(v1::State state) {
  return state == v1::SUCCEEDED || state == v1::FAILED || state == v1::CANCELLED;
}

// The team of a job that names none.
inline constexpr char kDefaultTeam[] = "default";

// The mesh of the run's current attempt, or else the mesh that its spec asks for.
inline const v1::MeshShape& MeshOf(const v1::Run& run) {
  return run.has_mesh() ? run.mesh() : run.spec().mesh();
}

// Whether the job's runs are the combinations of a sweep, which succeed and fail independently.
inline bool IsSweep(const v1::Job& job) { return !job.spec().sweep().empty(); }

// Whether the job's runs are judged against the first.
inline bool IsComparison(const v1::Job& job) { return job.runs_size() > 1 && !IsSweep(job); }

// Whether the run with this index is one that gets a verdict.
inline bool IsCandidate(const v1::Job& job, int index) {
  return IsComparison(job) && index > 0 && !job.runs(index).has_probe();
}

// Whether the run has failed without ending the job's other runs. Its `interruption` then says why.
inline bool HasFailedAlone(const v1::Job& job, const v1::Run& run) {
  return run.state() == v1::FAILED && (IsSweep(job) || &run != &job.runs(0));
}

// Whether `compare.stop_early` ended the run. No other run is cancelled in a job with a verdict.
inline bool WasStoppedEarly(const v1::Job& job, const v1::Run& run) {
  return run.state() == v1::CANCELLED && job.verdict();
}

// Whether a worker or a run with this numerics identity is of release 0.2.
inline bool IsOfRelease02(std::string_view numerics) { return numerics.starts_with("numerics 2,"); }

// For example, "a fork of j-6c1f0e9a42d7b385 (run main) after step 100".
inline std::string OriginText(const v1::Origin& origin) {
  return absl::StrCat("a fork of ", origin.job(), " (run ", origin.run(), ") after step ",
                      origin.step());
}

// Whether the run saves checkpoints. Probes and recorded candidates do not.
inline bool SavesCheckpoints(const v1::Run& run) {
  return !run.has_probe() && !run.spec().has_recorded();
}

// Returns the index of the run with this name. An empty name means the first run, except among the
// runs of a sweep, none of which stands for the others.
inline absl::StatusOr<int> FindRun(const v1::Job& job, std::string_view name) {
  const bool needs_name = IsSweep(job) && job.runs_size() > 1;
  std::string names;
  for (int index = 0; index < job.runs_size(); ++index) {
    if ((name.empty() && !needs_name) || job.runs(index).name() == name) return index;
    if (!job.runs(index).has_probe())
      absl::StrAppend(&names, index == 0 ? "" : ", ", job.runs(index).name());
  }
  if (name.empty() && needs_name)
    return BadInput(job.id(), " is a sweep; say with --run which of its runs you mean: ", names);
  return absl::NotFoundError(absl::StrCat(job.id(), " has no run ", name, "; it has ", names));
}

}  // namespace lockstep
