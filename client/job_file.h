#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "common/job_plan.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// A job as the user wrote it, and what follows from that on this host.
struct JobFile {
  v1::JobSpec spec;
  JobPlan plan;
  std::vector<v1::LocalFile> files;
  // The nameless files behind those that stand for folders of images.
  std::vector<File> packs;
};

// Reads a job, applies `settings` ("a.b=value"), and finds its files. Every error is
// InvalidArgument.
absl::StatusOr<JobFile> ReadJobFile(const Path& path, std::span<const std::string> settings);

// Reads "replicate=2,shard=3".
absl::StatusOr<v1::MeshShape> ParseMesh(const std::string& text);

// Has the rank program check each run against its model and data. The result has all warnings and,
// if `estimate` is set, the runs.
absl::StatusOr<v1::Plan> CheckWithEngine(const JobFile& job, bool estimate);

}  // namespace lockstep
