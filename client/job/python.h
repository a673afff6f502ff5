// Has our Python package do what the client cannot: prepare a job, or check a script.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "common/io/json.h"

namespace lockstep {

// Runs `$LOCKSTEP_PYTHON -m lockstep` on a request, and returns its answer. Its progress goes to
// standard error. `who` names what needs Python, for the error that says how to install it.
//   InvalidArgument: the answer is an error, or Python or the package is missing.
//   Cancelled: the user has pressed Ctrl-C.
absl::StatusOr<Json> AskPython(Json request, std::string_view who);

}  // namespace lockstep
