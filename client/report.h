#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/connection.h"

namespace lockstep {

// The job as it is now, as one HTML page that has no script and loads nothing.
absl::StatusOr<std::string> ReportPage(Connection& connection, const v1::Job& job);

}  // namespace lockstep
