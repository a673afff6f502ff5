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

// A child process. It is detached from the terminal, so Ctrl-C does not reach it.
class Subprocess {
 public:
  struct Options {
    // The command line, which starts with the program's path.
    std::vector<std::string> arguments;
    // The child's descriptor i is a copy of our `descriptors[i]`. It inherits no others.
    std::vector<int> descriptors;
    // The signal that the child gets when the thread that started it ends, however that happens; 0
    // for none.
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
  // Lets the child outlive this object.
  void Disown() { pid_ = 0; }

  // Returns how the child ended, or nothing while it runs. The status is OK for exit code 0, and
  // otherwise says "exited with code 3" or "was killed by ...".
  const std::optional<absl::Status>& Poll();
  // As Poll, but blocks until the child has ended.
  const absl::Status& Wait();
  // The child's exit code, or -1 unless it has exited by itself.
  int exit_code() const { return exit_code_; }
  // The signal that killed the child, or 0 if none did.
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

// Runs a program to its end with `input` on its standard input, and returns its standard output. If
// the program fails, the error quotes its standard error. The program is killed as soon as
// `is_wanted` returns false.
absl::StatusOr<std::string> RunProgram(std::vector<std::string> arguments, std::string_view input,
                                       absl::FunctionRef<bool()> is_wanted);

}  // namespace lockstep
