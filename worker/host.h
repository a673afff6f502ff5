#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_service.pb.h"
#include "worker/options.h"

namespace lockstep {

// What a worker has to offer, as its flags and its host determine it.
struct Host {
  v1::Worker worker;
  // The folder of each data root by its name, with symbolic links resolved.
  std::map<std::string, Path> data_roots;
  // A CPU slot's share of the cores.
  int slot_cores = 1;
};

// Finds the host's devices and checks the flags against them. With --interface it also sets NCCL's
// environment variable, so call it before any thread starts.
absl::StatusOr<Host> SurveyHost(const WorkerOptions& options);

}  // namespace lockstep
