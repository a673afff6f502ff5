// What the main functions of the two daemons share.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/log.h"

namespace lockstep {

// Sets up logging and signals, runs `serve` and returns the exit code. Call it before any thread
// starts.
int RunDaemon(LogFormat log_format, absl::FunctionRef<absl::Status()> serve);

// Waits for SIGTERM or SIGINT. Returns the signal's number, or 0 if none came within `timeout`.
int WaitForStopSignal(absl::Duration timeout);

}  // namespace lockstep
