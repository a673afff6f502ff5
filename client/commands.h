// The client's commands. Results go to standard output, progress and errors to standard error.
#pragma once

#include "client/arguments.h"

namespace lockstep {

// The commands about jobs.
Command RunCommand, SubmitCommand, PlanCommand, WatchCommand, StatusCommand, ListCommand,
    LogsCommand, MetricsCommand, MemoryCommand, ProfileCommand, CancelCommand, DeleteCommand,
    ExportCommand, ReportCommand, ResumeCommand, EventsCommand, CheckpointsCommand, VersionCommand;

// Runs a command, prints its error if it has one, and returns the exit code.
int Execute(Command& command, const Arguments& arguments);

}  // namespace lockstep
