#include "common/daemon/daemon.h"

#include <algorithm>
#include <csignal>

#include "absl/log/log.h"
#include "common/io/file.h"
#include "common/io/openssl.h"

namespace lockstep {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

}  // namespace

int RunDaemon(LogFormat log_format, absl::FunctionRef<absl::Status()> serve) {
  StartLog(log_format);
  StartOpenSsl();
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  AllowManyOpenFiles();

  const absl::Status status = serve();
  if (status.ok()) return 0;
  LOG(ERROR) << status.message();
  return absl::IsInvalidArgument(status) ? 2 : 3;
}

int WaitForStopSignal(absl::Duration timeout) {
  const sigset_t signals = StopSignals();
  const timespec limit = absl::ToTimespec(timeout);
  return std::max(0, sigtimedwait(&signals, nullptr, &limit));
}

}  // namespace lockstep
