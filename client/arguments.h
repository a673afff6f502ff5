#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/access.h"

namespace lockstep {

// The flags and arguments of all commands.
struct Arguments {
  Access access;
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
  std::string dtype;
  bool merge = false;
  bool best = false;
  int stage = 0;
  bool follow = false;
  std::optional<int> step;
  std::optional<int> steps;
  std::optional<std::string> mesh;
  bool allow_other_numerics = false;
  bool allow_changed_data = false;
  std::vector<std::string> states;
  std::vector<std::string> labels;
  std::vector<std::string> data_roots;
  // The training command of `check`.
  std::vector<std::string> command;

  // The name of a worker, a team or a token.
  std::string name;
  std::string team;
  std::string role;
  std::optional<int> quota;
  std::optional<int> max_priority;
  bool reset = false;
  // A token's lifetime, a job's age or a time limit, depending on the command.
  std::optional<absl::Duration> duration;
  bool dry_run = false;
  std::string target;
};

enum class ExitCode : uint8_t { kDone = 0, kRunsDiffer = 1, kBadInput = 2, kFailed = 3 };

// The signature of every command. An error is printed and turned into an exit code by Execute().
using Command = absl::StatusOr<ExitCode>(const Arguments&);

}  // namespace lockstep
