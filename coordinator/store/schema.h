#pragma once

#include "absl/status/status.h"
#include "coordinator/store/database.h"

namespace lockstep {

// Brings a new or an earlier job database to the current version, in one transaction.
// FailedPrecondition if a later release wrote it.
absl::Status Migrate(Database& database);

}  // namespace lockstep
