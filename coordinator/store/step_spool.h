#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/io/file.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Holds a run's observations until the runs that it is compared with have reached the same steps.
// They are needed only to name the tensor in which two runs first differ, which replays can do too.
// So they are written without a sync, and one that is lost or damaged is no error. Thread-safe.
class StepSpool {
 public:
  // With an empty path, nothing is held.
  explicit StepSpool(Path folder) : folder_(std::move(folder)) {}

  // `lead` is by how many steps the run is ahead. An observation is dropped if that many would have
  // more than 1 GiB, or if the disk is nearly full.
  void Put(std::string_view job, int run, const v1::Observation& observation, int lead) const;

  std::optional<v1::Observation> Get(std::string_view job, int run, int step) const;
  void Erase(std::string_view job, int run, int step) const;

  std::vector<std::string> ListJobs() const;
  void EraseJob(std::string_view job) const;

 private:
  Path PathOf(std::string_view job, int run, int step) const;

  const Path folder_;
};

}  // namespace lockstep
