#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

// A child process in a session of its own, where a terminal's Ctrl-C does not reach it.
class Subprocess {
 public:
  struct Options {
    // The first is the program's path.
    std::vector<std::string> arguments;
    // The child's descriptor i is a copy of our `descriptors[i]`. It inherits no others.
    std::vector<int> descriptors;
    // What the child gets when the thread that started it ends, however that happens; 0 for none.
    int orphan_signal = SIGKILL;
  };

  static absl::StatusOr<Subprocess> Start(const Options& options);
  Subprocess(Subprocess&& other) noexcept
      : pid_(std::exchange(other.pid_, 0)),
        end_(std::move(other.end_)),
        exit_code_(other.exit_code_),
        fatal_signal_(other.fatal_signal_) {}
  // Kills and reaps the child, unless it has ended or was disowned.
  ~Subprocess();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  void Disown() { pid_ = 0; }

  // How the child ended: OK for exit code 0, else "exited with code 3" or "was killed by ...".
  const std::optional<absl::Status>& Poll();
  const absl::Status& Wait();
  // -1 unless the child has exited by itself.
  int exit_code() const { return exit_code_; }
  // 0 unless a signal has killed it.
  int fatal_signal() const { return fatal_signal_; }

 private:
  explicit Subprocess(pid_t pid) : pid_(pid) {}
  void Reap(int flags);

  pid_t pid_;
  std::optional<absl::Status> end_;
  int exit_code_ = -1;
  int fatal_signal_ = 0;
};

// The path of another of Lockstep's programs, which are installed in one folder.
absl::StatusOr<std::string> SiblingProgram(std::string_view name);

// Runs a program to its end with `input` on its standard input, and returns its standard output.
// The error of a failed program quotes its standard error. Kills it once it is no longer wanted.
absl::StatusOr<std::string> RunProgram(std::vector<std::string> arguments, std::string_view input,
                                       absl::FunctionRef<bool()> is_wanted);

}  // namespace lockstep
