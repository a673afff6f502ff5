#pragma once

#include <string>

#include "client/connection.h"

namespace lockstep {

// Writes a run's profile in the Trace Event format, which Perfetto opens. Each rank appears as a
// process.
absl::Status WriteProfile(Connection& connection, const std::string& id, const std::string& run,
                          const Path& path);

}  // namespace lockstep
