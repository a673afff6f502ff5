// Compares the fingerprints of two runs. Pure functions.
#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Gives a run's observation of a step, or nothing past its last.
using Observations = absl::FunctionRef<absl::StatusOr<std::optional<v1::Observation>>(int step)>;

// Nothing if the runs agree throughout. A tensor or a step that only one has is a difference.
absl::StatusOr<std::optional<v1::Difference>> FirstDifference(Observations reference,
                                                              Observations candidate);

// The verdict on two runs whose fingerprints differ.
v1::Verdict JudgeDifference(const v1::JobSpec& reference, const v1::JobSpec& candidate);

}  // namespace lockstep
