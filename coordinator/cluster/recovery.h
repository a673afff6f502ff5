// Decides how a run goes on after a failure, and what caused a stall. These are pure functions.
#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "lockstep/v1/record.pb.h"

namespace lockstep {

// Of the meshes to which a run may shrink, returns the one with the most ranks that fits in
// `slots`. Among meshes of equal size it keeps the axes that save the most memory.
std::optional<v1::MeshShape> LargestMesh(const v1::Run& run, int slots);

// Returns the fewest slots for which LargestMesh finds a mesh.
int FewestRanks(const v1::Run& run);

// Returns the time limit of a step on `mesh`. It is the job's `step_timeout` times the factor by
// which a rank's work exceeds that on the mesh for which the limit was given.
absl::Duration StepTimeoutOn(const v1::Run& run, const v1::MeshShape& mesh);

// Returns the failure of a stalled attempt with a text that names the rank that holds the others
// up, and the collective in which they wait.
v1::Failure ExplainStall(const v1::AttemptRecord& attempt);

// Returns the attempt's part that has a rank, and the rank's slot there. The part is null if the
// attempt has no such rank.
std::pair<const v1::AttemptRecord::Part*, int> LocateRank(const v1::AttemptRecord& attempt,
                                                          int rank);

}  // namespace lockstep
