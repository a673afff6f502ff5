#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "coordinator/store/database.h"

namespace lockstep {

// How often each thing happened.
using Tally = std::map<std::string, int64_t>;

// Drives the real Cluster and JobStore through one random schedule of jobs, faults and delays,
// among simulated workers, and then lets all heal. Throws if an invariant breaks. `database` is
// migrated and has no jobs, before and after.
void Simulate(uint64_t seed, Database& database, Tally& tally);

}  // namespace lockstep
