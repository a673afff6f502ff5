#pragma once

#include "absl/status/status.h"

namespace lockstep {

// While one of these lives, the first SIGINT or SIGTERM only makes `has_caught` true, so that the
// command can stop in good order and remove what it has half written. A second ends the client.
class SignalCatcher {
 public:
  SignalCatcher();
  SignalCatcher(const SignalCatcher&) = delete;
  ~SignalCatcher();

  // Thread-safe.
  static bool has_caught();

  // Returns Cancelled once a signal has come.
  static absl::Status Check();
};

}  // namespace lockstep
