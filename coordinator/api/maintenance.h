// Garbage collection and backups, while jobs go on.
#pragma once

#include "absl/functional/function_ref.h"
#include "coordinator/api/components.h"

namespace lockstep {

absl::StatusOr<v1::CollectGarbageResponse> CollectGarbage(const v1::CollectGarbageRequest& request,
                                                          Parts& parts);

// Passes the messages of AdminService.Backup to `send`.
absl::Status Backup(Parts& parts, absl::FunctionRef<absl::Status(const v1::BackupResponse&)> send);

}  // namespace lockstep
