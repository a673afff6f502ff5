#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/job/preparation.h"
#include "common/io/file.h"
#include "common/spec/job_inputs.h"
#include "common/spec/job_plan.h"

namespace lockstep {

// A job as it is to be submitted, with its resolved runs and its files on this host.
struct JobFile {
  v1::JobSpec spec;
  JobPlan plan;
  // The files to upload, which are all inputs outside the data roots.
  JobInputs inputs;
  // The names of the data roots that the job reads from.
  std::set<std::string> data_roots;
  // The paths of `spec` whose files the preparation has made or downloaded.
  std::set<std::string> made;
};

// Returns a job as its file states it, with no check but that of its syntax and its keys.
absl::StatusOr<v1::JobSpec> ParseJobFile(const Path& path);

// Reads a job file, applies the `settings` of --set ("a.b=value"), prepares the job if it needs
// that, and finds its files. Every error is InvalidArgument, or Cancelled after Ctrl-C.
absl::StatusOr<JobFile> ReadJobFile(const Path& path, std::span<const std::string> settings,
                                    JobUse use = JobUse::kTraining);

// Applies the `settings` of --set to a job.
absl::Status ApplySettings(std::span<const std::string> settings, v1::JobSpec& spec);

// Returns where a path of a job lies on this host. A relative one starts at `folder`.
Path LocateInput(const Path& folder, const std::string& path);

// Adds the files of one input, with the additional chat templates of a model or a tokenizer.
absl::Status AddInput(const v1::JobSpec& run, const InputPath& input, const Path& location,
                      JobInputs& inputs);

// Parses the value of --mesh, such as "replicate=2,shard=3".
absl::StatusOr<v1::MeshShape> ParseMesh(const std::string& text);

}  // namespace lockstep
