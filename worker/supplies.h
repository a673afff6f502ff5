#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/spec/job_inputs.h"
#include "worker/line.h"
#include "worker/site.h"

namespace lockstep {

// A job's inputs on this host, from the cache, the coordinator and the data roots. They stay as
// long as this object does.
class Supplies {
 public:
  // `site` must outlive it.
  explicit Supplies(const Site& site) : site_(site) {}
  Supplies(const Supplies&) = delete;
  ~Supplies();

  // InvalidArgument if a path in a data root is wrong. Hanging up `line` ends it.
  absl::StatusOr<std::vector<v1::LocalFile>> Gather(
      std::span<const v1::JobSpec> runs,
      const google::protobuf::RepeatedPtrField<v1::InputFile>& uploads, Line& line);

  const std::vector<std::string>& warnings() const { return rooted_.warnings(); }

 private:
  absl::StatusOr<Cache::Entry> Fetch(const std::string& digest, Line& line);
  absl::Status FindInRoots(const v1::JobSpec& run, Line& line);

  const Site& site_;
  std::vector<Cache::Entry> cached_;
  JobInputs rooted_;
};

}  // namespace lockstep
