// The client's commands. Results go to standard output, progress and errors to standard error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// The flags and arguments of all commands.
struct Arguments {
  std::string coordinator;
  std::string state_dir;
  bool json = false;

  std::string job_file;
  std::vector<std::string> settings;
  std::string id;
  std::string run;
  std::string folder;
  std::string file;
  std::vector<std::string> exclude;
  int64_t max_shard_size = 0;
  std::string format;
  int stage = 0;
  bool follow = false;
  std::optional<int> step;
  std::optional<int> steps;
  std::optional<std::string> mesh;
  bool allow_other_numerics = false;
  std::string worker;
};

enum class ExitCode : uint8_t { kDone = 0, kRunsDiffer = 1, kBadInput = 2, kFailed = 3 };

using Command = absl::StatusOr<ExitCode>(const Arguments&);

Command RunCommand, SubmitCommand, PlanCommand, WatchCommand, StatusCommand, ListCommand,
    LogsCommand, MetricsCommand, MemoryCommand, CancelCommand, DeleteCommand, ExportCommand,
    ReportCommand, ResumeCommand, EventsCommand, CheckpointsCommand, WorkersCommand, DrainCommand,
    UncordonCommand, VersionCommand;

// Runs a command, prints its error if it has one, and returns the exit code.
int Execute(Command& command, const Arguments& arguments);

}  // namespace lockstep
