// Tells a worker what kind of failure ended a rank, so that the coordinator knows whether to retry.
#pragma once

#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Classifies an exception by its text. The errors of CUDA's libraries share no type, and an
// operator's error loses its type when the operator's name is added.
v1::Failure Diagnose(std::string_view text);

// Runs `work` on the given rank, and returns the failure that its status or exception stands for.
std::optional<v1::Failure> Catching(int rank, absl::FunctionRef<absl::Status()> work);

}  // namespace lockstep
