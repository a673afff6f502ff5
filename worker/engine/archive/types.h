// The dtypes of an archive.
#pragma once

#include <c10/core/ScalarType.h>

#include <set>

#include "absl/status/statusor.h"
#include "common/io/json.h"

namespace lockstep {

// From the archive's number for it.
absl::StatusOr<c10::ScalarType> ReadScalarType(const Json& code);

// Turns an archive's floats into the job's.
struct Precision {
  c10::ScalarType operator()(c10::ScalarType type) const {
    return replaced.contains(type) ? own : type;
  }

  c10::ScalarType own = c10::kFloat;
  // fp32, and the dtypes of the archive's parameters.
  std::set<c10::ScalarType> replaced = {c10::kFloat};
};

}  // namespace lockstep
