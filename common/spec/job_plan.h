// Turns a submitted job into its runs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

struct JobPlan {
  // Named, resolved and checked. In a comparison the reference is first.
  std::vector<v1::JobSpec> runs;
  std::vector<std::string> warnings;
};

// InvalidArgument names the run and the field. A run has a seed if the job has one.
absl::StatusOr<JobPlan> PlanJob(const v1::JobSpec& job);

// The fields because of which two runs are different trainings.
std::vector<std::string> TaskDifferences(const v1::JobSpec& a, const v1::JobSpec& b);

// The fields because of which two correct runs may round differently.
std::vector<std::string> RoundingDifferences(const v1::JobSpec& a, const v1::JobSpec& b);

// For a candidate whose `cut.data` is not the reference's, in a model where that matters.
std::string CutDependenceWarning(const std::string& run, const std::string& dependence);

}  // namespace lockstep
