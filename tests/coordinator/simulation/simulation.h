#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lockstep::simulation {

// Counts how often each kind of event happened.
using Tally = std::map<std::string, int64_t>;

// Drives the real Cluster and stores through one random schedule of jobs, faults and delays for
// each seed below `seeds`, among simulated workers and clients. Each schedule ends with a calm
// period in which all jobs must finish. Throws, naming the seed, if an invariant breaks.
Tally Simulate(uint64_t seeds);

}  // namespace lockstep::simulation
