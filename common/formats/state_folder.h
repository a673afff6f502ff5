#pragma once

namespace lockstep {

// The job database, in a coordinator's state folder and in a backup.
inline constexpr char kDatabaseFile[] = "jobs.sqlite";

// The index of a backup. A coordinator refuses a state folder that has one, so that it never
// changes a backup.
inline constexpr char kBackupFile[] = "backup.json";

}  // namespace lockstep
