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

// A job as the user wrote it, with its resolved runs and its files on this host.
struct JobFile {
  v1::JobSpec spec;
  JobPlan plan;
  // The files to upload, which are all inputs outside the data roots.
  JobInputs inputs;
  // The names of the data roots that the job reads from.
  std::set<std::string> data_roots;
};

// Reads a job file, applies the `settings` of --set ("a.b=value"), and finds the job's files. Every
// error is InvalidArgument.
absl::StatusOr<JobFile> ReadJobFile(const Path& path, std::span<const std::string> settings);

// Parses the value of --mesh, such as "replicate=2,shard=3".
absl::StatusOr<v1::MeshShape> ParseMesh(const std::string& text);

}  // namespace lockstep
