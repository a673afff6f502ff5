// Garbage collection and backups. Both run while jobs go on.
#pragma once

#include "absl/functional/function_ref.h"
#include "coordinator/api/components.h"

namespace lockstep {

// Deletes the finished jobs that are too old, and the uploaded files that nothing needs.
absl::StatusOr<v1::CollectGarbageResponse> CollectGarbage(const v1::CollectGarbageRequest& request,
                                                          Components& components);

// Passes a snapshot of the database, and every file that it names, to `send` as the messages of
// AdminService.Backup. Those files are held meanwhile, and others are removed as usual.
absl::Status Backup(const v1::BackupRequest& request, Components& components,
                    absl::FunctionRef<absl::Status(const v1::BackupResponse&)> send);

}  // namespace lockstep
