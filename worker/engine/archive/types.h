// The dtypes of an archive.
#pragma once

#include <c10/core/ScalarType.h>

#include <set>

#include "absl/status/statusor.h"
#include "common/io/json.h"

namespace lockstep {

// Returns the dtype that has this number in the archive's schema.
absl::StatusOr<c10::ScalarType> ReadScalarType(const Json& code);

// Maps the dtypes of an archive's floats to the job's, and leaves other dtypes as they are.
struct Precision {
  c10::ScalarType operator()(c10::ScalarType type) const {
    return replaced.contains(type) ? own : type;
  }

  // The dtype of the job's floats.
  c10::ScalarType own = c10::kFloat;
  // The dtypes that become `own`: fp32, and those of the archive's parameters.
  std::set<c10::ScalarType> replaced = {c10::kFloat};
};

}  // namespace lockstep
