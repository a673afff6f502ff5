// The meaning of a resolved JobSpec: one run, with every default filled in.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/spec/fields.h"
#include "common/spec/ranges.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

inline constexpr int kLeastPriority = -1000;

// Fills in every default but the seed, the device and `cut.data`, which depend on other things, and
// those of recovery, which have functions below.
void FillDefaults(v1::JobSpec& run);

// Checks all that needs no file. InvalidArgument names the field.
absl::Status CheckRun(const v1::JobSpec& run);

int CheckpointsToKeep(const v1::JobSpec& run);
int MaxAttempts(const v1::JobSpec& run);
absl::Duration StepTimeout(const v1::JobSpec& run);
// An axis on which it exceeds the run's mesh does not shrink.
v1::MeshShape MinMesh(const v1::JobSpec& run);

// With 1 for each axis that is not given.
v1::MeshShape WithAllAxes(v1::MeshShape mesh);

// The names and sizes, outermost first.
std::vector<std::pair<std::string, int>> AxesOf(const v1::MeshShape& mesh);

// "cut.data 4, cut.tensor 2".
std::string CutText(const v1::Cut& cut);

int RankCount(const v1::MeshShape& mesh);

// "replicate=2,shard=3", or "1 rank".
std::string MeshText(const v1::MeshShape& mesh);

// "fp32".
std::string PrecisionText(v1::JobSpec::Precision precision);

// Whether a text file of this name holds a JSON object a line.
bool IsJsonLines(std::string_view path);

// The names of the data roots that the run reads from.
std::set<std::string> DataRoots(const v1::JobSpec& run);

}  // namespace lockstep
