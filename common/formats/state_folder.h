#pragma once

namespace lockstep {

// In a coordinator's state folder, and in a backup.
inline constexpr char kDatabaseFile[] = "jobs.sqlite";

// Marks a backup. A coordinator refuses such a folder, which it would change.
inline constexpr char kBackupFile[] = "backup.json";

}  // namespace lockstep
