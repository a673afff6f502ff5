#include "common/io/subprocess.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Runs between fork and exec in a threaded program, so it may not allocate or lock.
[[noreturn]] void BecomeChild(char* const* arguments, const std::vector<File>& descriptors,
                              int orphan_signal, pid_t parent) {
  setsid();
  if (orphan_signal != 0) {
    prctl(PR_SET_PDEATHSIG, orphan_signal);
    if (getppid() != parent) _exit(1);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  const int count = static_cast<int>(descriptors.size());
  for (int target = 0; target < count; ++target) dup2(descriptors[target].descriptor(), target);
  // Our own descriptors close on exec. This closes those that our parent left open for us.
  for (int other = count; other < 1024; ++other) close(other);
  execv(arguments[0], arguments);
  _exit(127);
}

}  // namespace

absl::StatusOr<Subprocess> Subprocess::Start(const Options& options) {
  std::vector<char*> arguments;
  arguments.reserve(options.arguments.size() + 1);
  for (const std::string& argument : options.arguments) {
    arguments.push_back(const_cast<char*>(argument.c_str()));
  }
  arguments.push_back(nullptr);

  // The copies have numbers above all targets, so that placing one cannot overwrite another.
  std::vector<File> descriptors;
  for (const int source : options.descriptors) {
    const int copy = fcntl(source, F_DUPFD_CLOEXEC, static_cast<int>(options.descriptors.size()));
    if (copy < 0) return absl::ErrnoToStatus(errno, "cannot copy a descriptor");
    descriptors.emplace_back(copy, "");
  }

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "cannot start a process");
  if (pid == 0) BecomeChild(arguments.data(), descriptors, options.orphan_signal, parent);
  return Subprocess(pid);
}

Subprocess::~Subprocess() {
  if (pid_ == 0) return;
  Signal(SIGKILL);
  Reap(0);
}

void Subprocess::Signal(int signal) const {
  if (pid_ != 0 && !end_) kill(pid_, signal);
}

const std::optional<absl::Status>& Subprocess::Poll() {
  Reap(WNOHANG);
  return end_;
}

const absl::Status& Subprocess::Wait() {
  while (!end_) Reap(0);
  return *end_;
}

void Subprocess::Reap(int flags) {
  if (end_) return;
  int how = 0;
  const pid_t reaped = TEMP_FAILURE_RETRY(waitpid(pid_, &how, flags));
  if (reaped == 0) return;
  if (reaped < 0) {
    end_ = absl::ErrnoToStatus(errno, "cannot be waited for");
  } else if (WIFSIGNALED(how)) {
    fatal_signal_ = WTERMSIG(how);
    end_ = absl::AbortedError(
        absl::StrCat("was killed by signal ", WTERMSIG(how), " (", strsignal(WTERMSIG(how)), ")"));
  } else {
    exit_code_ = WEXITSTATUS(how);
    end_ = exit_code_ == 0 ? absl::OkStatus()
                           : absl::AbortedError(absl::StrCat("exited with code ", exit_code_));
  }
}

absl::StatusOr<std::string> SiblingProgram(std::string_view name) {
  std::error_code ignored;
  const Path path = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / name;
  if (access(path.c_str(), X_OK) != 0) {
    return absl::UnavailableError(absl::StrCat(
        path.string(), " is missing; install all of Lockstep's programs in one folder"));
  }
  return path.string();
}

absl::StatusOr<std::string> RunProgram(std::vector<std::string> arguments, std::string_view input,
                                       absl::FunctionRef<bool()> is_wanted) {
  constexpr int64_t kMaxOutputBytes = 64 << 20;
  ASSIGN_OR_RETURN(const File in, File::InMemory(input));
  ASSIGN_OR_RETURN(const File out, File::InMemory(""));
  ASSIGN_OR_RETURN(const File errors, File::InMemory(""));
  const Subprocess::Options options = {
      .arguments = std::move(arguments),
      .descriptors = {in.descriptor(), out.descriptor(), errors.descriptor()}};
  ASSIGN_OR_RETURN(Subprocess child, Subprocess::Start(options));
  for (; !child.Poll(); absl::SleepFor(absl::Milliseconds(2))) {
    if (!is_wanted()) return absl::CancelledError("stopped");
  }
  if (const absl::Status& end = child.Wait(); !end.ok()) {
    ASSIGN_OR_RETURN(const std::string said, errors.ReadAll(kMaxOutputBytes));
    return absl::InternalError(absl::StrCat(options.arguments[0], " ", end.message(), ": ",
                                            absl::StripAsciiWhitespace(said)));
  }
  return out.ReadAll(kMaxOutputBytes);
}

}  // namespace lockstep
