// Turns a submitted job into its runs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

struct JobPlan {
  // The runs, each named, checked and with its defaults filled in. In a comparison the reference is
  // first.
  std::vector<v1::JobSpec> runs;
  std::vector<std::string> warnings;
};

// Expands a job into its runs. An InvalidArgument error names the run and the field. The runs have
// a seed only if the job has one. A fork passes the step of its checkpoint as `start_step`.
absl::StatusOr<JobPlan> PlanJob(const v1::JobSpec& job, int start_step = 0);

// The names of the fields that make two resolved runs different trainings.
std::vector<std::string> TaskDifferences(const v1::JobSpec& a, const v1::JobSpec& b);

// The names of the fields that may make two correct, resolved runs round differently.
std::vector<std::string> RoundingDifferences(const v1::JobSpec& a, const v1::JobSpec& b);

// The warning for a candidate whose `cut.data` differs from the reference's, in a model whose
// result depends on it. `dependence` says why it does.
std::string CutDependenceWarning(const std::string& run, const std::string& dependence);

}  // namespace lockstep
