#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/spec/job_inputs.h"
#include "worker/coordinator_link.h"
#include "worker/worker_context.h"

namespace lockstep {

// A job's inputs on this host, from the cache, the coordinator and the data roots. They stay as
// long as this object does.
class LocalInputs {
 public:
  // `context` must outlive it.
  explicit LocalInputs(const WorkerContext& context) : context_(context) {}
  LocalInputs(const LocalInputs&) = delete;
  ~LocalInputs();

  // InvalidArgument if a path in a data root is wrong. Hanging up `link` ends it.
  absl::StatusOr<std::vector<v1::LocalFile>> Collect(
      std::span<const v1::JobSpec> runs,
      const google::protobuf::RepeatedPtrField<v1::InputFile>& uploads, CoordinatorLink& link);

  const std::vector<std::string>& warnings() const { return rooted_.warnings(); }

 private:
  absl::StatusOr<Cache::Entry> Fetch(const std::string& digest, CoordinatorLink& link);
  absl::Status FindInRoots(const v1::JobSpec& run, CoordinatorLink& link);

  const WorkerContext& context_;
  std::vector<Cache::Entry> cached_;
  JobInputs rooted_;
};

}  // namespace lockstep
