#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_service.pb.h"
#include "worker/options.h"

namespace lockstep {

// What a worker finds on its host, given its flags.
struct Host {
  v1::Worker worker;
  // By name, without links.
  std::map<std::string, Path> data_roots;
};

// With --interface, it also points NCCL there. So call it before any thread starts.
absl::StatusOr<Host> SurveyHost(const WorkerOptions& options);

}  // namespace lockstep
