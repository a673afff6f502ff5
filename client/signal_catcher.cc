#include "client/signal_catcher.h"

#include <atomic>
#include <csignal>

namespace lockstep {
namespace {

std::atomic<bool> is_signalled = false;

}  // namespace

SignalCatcher::SignalCatcher() {
  struct sigaction action = {};
  action.sa_handler = [](int) { is_signalled = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

SignalCatcher::~SignalCatcher() {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
  is_signalled = false;
}

bool SignalCatcher::has_caught() { return is_signalled; }

absl::Status SignalCatcher::Check() {
  return is_signalled ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace lockstep
