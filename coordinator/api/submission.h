// What a caller may ask of the cluster. The errors are those of the RPCs of the same names.
#pragma once

#include "absl/functional/function_ref.h"
#include "coordinator/api/components.h"

namespace lockstep {

absl::StatusOr<v1::Job> CreateJobFor(const Caller& caller, v1::CreateJobRequest request,
                                     Parts& parts);
absl::StatusOr<v1::Job> ResumeJobFor(const Caller& caller, const v1::ResumeJobRequest& request,
                                     Parts& parts);
absl::StatusOr<v1::Plan> PlanJobFor(const Caller& caller, const v1::PlanJobRequest& request,
                                    Parts& parts, absl::FunctionRef<bool()> is_wanted);

}  // namespace lockstep
