// The defaults and rules of one run. A run's JobSpec is called resolved once its defaults are
// filled in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/spec/data_spec.h"
#include "common/spec/fields.h"
#include "common/spec/ranges.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

inline constexpr int kLeastPriority = -1000;

// Fills in the run's defaults. It leaves out the seed, the device, the arithmetic with its threads,
// and `cut.data`, which depend on more than this spec. The recovery settings have the functions
// below.
void FillDefaults(v1::JobSpec& run);

// Checks everything about a resolved run that needs no file. InvalidArgument names the field.
absl::Status CheckRun(const v1::JobSpec& run);

// The run's recovery settings, or their defaults.
int CheckpointsToKeep(const v1::JobSpec& run);
int MaxAttempts(const v1::JobSpec& run);
absl::Duration StepTimeout(const v1::JobSpec& run);
// Returns by how much a rank's work in a step may grow if a run moves from one mesh to another. It
// is at least 1.
int Slowdown(const v1::MeshShape& from, const v1::MeshShape& to);

// Returns the run without the initial weights that a checkpoint replaces, so that a restore needs
// none of their files. A checkpoint replaces neither the frozen weights of `model.lora` nor the
// reference of `loss.dpo`, so such a run stays as it is.
v1::JobSpec WithoutInitialWeights(v1::JobSpec run);

// Returns the run without what a twin or a replay leaves out: measurements and CUDA graphs.
v1::JobSpec InProbe(v1::JobSpec run);

// The size to which each axis may shrink. An axis on which it exceeds the run's mesh does not
// shrink.
v1::MeshShape MinMesh(const v1::JobSpec& run);

// Returns `mesh` with 1 for each axis that it does not state. The exceptions are `expert` and
// `context`, which it leaves out if they are 1, as the runs that release 0.2 has stored do.
v1::MeshShape WithAllAxes(v1::MeshShape mesh);

// These read the fields that a resolved run may leave out.
inline int ExpertRanks(const v1::MeshShape& mesh) { return mesh.has_expert() ? mesh.expert() : 1; }
inline int ContextRanks(const v1::MeshShape& mesh) {
  return mesh.has_context() ? mesh.context() : 1;
}
inline int ContextSlices(const v1::Cut& cut) { return cut.has_context() ? cut.context() : 1; }

// The number of ranks that take different micro-batches.
inline int64_t DataRanks(const v1::MeshShape& mesh) {
  return std::min<int64_t>(int64_t{mesh.replicate()} * mesh.shard(), INT32_MAX) * ExpertRanks(mesh);
}

// The number of ranks that share out a sample: along `spatial` or `context`. One of the two is 1.
inline int SampleRanks(const v1::MeshShape& mesh) { return mesh.spatial() * ContextRanks(mesh); }

// The names and sizes of the axes, outermost first.
std::vector<std::pair<std::string, int>> AxesOf(const v1::MeshShape& mesh);

// For example, "cut.data 4, cut.tensor 2".
std::string CutText(const v1::Cut& cut);

int RankCount(const v1::MeshShape& mesh);

// For example, "replicate=2,shard=3" or "1 rank".
std::string MeshText(const v1::MeshShape& mesh);

// For example, "fp32".
std::string PrecisionText(v1::JobSpec::Precision precision);

// The names of the data roots that the run reads from.
std::set<std::string> DataRoots(const v1::JobSpec& run);

}  // namespace lockstep
