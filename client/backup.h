// A backup is a folder with backup.json, jobs.sqlite, files/DIGEST and shards/CHECKPOINT/DIGEST.
// backup.json holds the format's version and the SHA-256 of every other file.
#pragma once

#include "client/arguments.h"

namespace lockstep {

// Each command fills a new folder, which becomes valid only when the command has finished.
Command BackupCommand, RestoreCommand;

}  // namespace lockstep
