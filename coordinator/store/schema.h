#pragma once

#include "absl/status/status.h"
#include "coordinator/store/database.h"

namespace lockstep {

// Brings an empty database, or one of an earlier release, to the current schema in one transaction.
// Returns FailedPrecondition if a later release wrote it.
absl::Status Migrate(Database& database);

}  // namespace lockstep
