#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/spec/job_inputs.h"
#include "worker/coordinator_link.h"
#include "worker/worker_context.h"

namespace lockstep {

// Makes a job's inputs available on this host. Uploaded files come from the cache or the
// coordinator, and the others from the data roots. The files stay for as long as this object lives.
class LocalInputs {
 public:
  // `context` must outlive this object.
  explicit LocalInputs(const WorkerContext& context) : context_(context) {}
  LocalInputs(const LocalInputs&) = delete;
  ~LocalInputs();

  // Returns where each input of `runs` lies on this host, after downloading those `uploads` that
  // the cache lacks. Returns InvalidArgument if a path in a data root is wrong. Closing `link`
  // cancels the call.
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
