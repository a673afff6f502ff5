// A backup is a folder with backup.json, jobs.sqlite, files/DIGEST and shards/CHECKPOINT/DIGEST.
// The first has the format's version and every other file's SHA-256.
#pragma once

#include "client/arguments.h"

namespace lockstep {

// Each makes its folder whole or not at all.
Command BackupCommand, RestoreCommand;

}  // namespace lockstep
