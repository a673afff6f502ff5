// Has our Python package do for a job what needs Transformers or a data library: download hf://
// models, export the graph of a model that is not built in, and tokenise data sets.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// What a command wants a job for.
enum class JobUse : uint8_t {
  kTraining,
  // No weights are downloaded, and a model that has none here is taken to start at random.
  kPlanning,
  // Weights are not needed, except to tell which tensors a graph takes from them.
  kPreparing,
};

// Returns where a path of a job lies on this host.
using Locator = std::function<Path(const std::string& path)>;

// Whether a resolved run cannot be submitted as it stands.
bool NeedsPreparation(const v1::JobSpec& run, const Locator& locate);

struct PreparedJob {
  // The job to submit. It has `prepared` in place of each `dataset`, a commit in each hf:// name,
  // and a `graph` for each model that needs one.
  v1::JobSpec spec;
  // Where the files lie for the paths that are new in `spec`.
  std::map<std::string, Path> locations;
  std::vector<std::string> warnings;
};

// Runs `$LOCKSTEP_PYTHON -m lockstep`, whose progress goes to standard error. Relative paths of the
// job start at `folder`.
//   InvalidArgument: the job's model or data cannot be prepared, or Python or a package is missing.
//   Cancelled: the user has pressed Ctrl-C.
absl::StatusOr<PreparedJob> PrepareJob(const v1::JobSpec& spec, const Path& folder, JobUse use);

}  // namespace lockstep
