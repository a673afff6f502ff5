#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "common/spec/job_inputs.h"
#include "common/spec/job_plan.h"

namespace lockstep {

// A job as the user wrote it, and what follows from that on this host.
struct JobFile {
  v1::JobSpec spec;
  JobPlan plan;
  // All but those in data roots.
  JobInputs inputs;
  std::set<std::string> data_roots;
};

// Reads a job, applies `settings` ("a.b=value"), and finds its files. Every error is
// InvalidArgument.
absl::StatusOr<JobFile> ReadJobFile(const Path& path, std::span<const std::string> settings);

// Reads "replicate=2,shard=3".
absl::StatusOr<v1::MeshShape> ParseMesh(const std::string& text);

}  // namespace lockstep
