#pragma once

#include <thread>

#include "lockstep/v1/worker_service.pb.h"
#include "worker/line.h"
#include "worker/site.h"

namespace lockstep {

// Checks one job for a client that cannot, on a thread of its own, and reports the outcome.
class Checker {
 public:
  // `site` must outlive the checker.
  Checker(const Site& site, const v1::Check& check);
  // Gives up, and waits until the rank program is gone.
  ~Checker() { line_.HangUp(); }

 private:
  absl::StatusOr<v1::Plan> Run(const Site& site, const v1::Check& check);

  Line line_;
  std::jthread thread_;
};

}  // namespace lockstep
