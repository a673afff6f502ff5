#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "lockstep/v1/report.pb.h"
#include "worker/engine/comm/shared_keys.h"

namespace lockstep {

// A rank's calls to its worker, over the socket that it inherits.
class WorkerLink {
 public:
  WorkerLink(std::string attempt_id, int rank);
  ~WorkerLink();

  absl::Status Report(const v1::Report& report);

  // The attempt's store on the coordinator. It must not outlive the link.
  SharedKeys Keys();

 private:
  struct Stubs;

  std::string attempt_id_;
  int rank_;
  std::unique_ptr<Stubs> stubs_;
};

}  // namespace lockstep
