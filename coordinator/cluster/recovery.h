// Decisions after a failure. Pure functions.
#pragma once

#include <optional>
#include <string>

#include "lockstep/v1/record.pb.h"

namespace lockstep {

// The mesh with the most ranks that fits in `slots`, among those on which a run may go on. Of equal
// ones it takes that which splits the most memory.
std::optional<v1::MeshShape> LargestMesh(const v1::Run& run, int slots);

// The fewest slots for which that gives a mesh.
int FewestRanks(const v1::Run& run);

// Names the rank that holds the others up, and what they wait for.
v1::Failure ExplainStall(const v1::AttemptRecord& attempt);

// The part that has a rank, or null, and its slot there.
std::pair<const v1::AttemptRecord::Part*, int> PlaceOf(const v1::AttemptRecord& attempt, int rank);

}  // namespace lockstep
