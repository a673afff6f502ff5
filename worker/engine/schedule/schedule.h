// What a rank does in a step, and in which order. It is a pure function, and needs no tensor.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/schedule/buckets.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

struct Action {
  enum Kind : uint8_t {
    kGather,    // Starts to assemble a bucket's parameters.
    kFree,      // Drops the assembled parameters.
    kForward,   // Runs a unit on the round's tile, once its parameters are there.
    kBackward,  // The same, backwards.
    kScatter,   // Starts to send a unit's gradient of a bucket to its owners in the team.
    kFold,      // Adds what that brought to the team's partial sums.
    kCombine,   // Starts to send the partial sums of a bucket to their owners among the teams.
    kSpread,    // Adds what that brought, and starts to share the total with the replicas.
  };

  Kind kind = kForward;
  int round = 0;
  int unit = -1;
  int bucket = -1;
};

enum class Pass : uint8_t { kForwardOnly, kForwardAndBackward };

// Every member of a team gets the same list, and skips the compute of a round in which it has no
// tile. Gathers run one unit ahead of the compute, and sums one unit behind.
std::vector<Action> Schedule(std::span<const Bucket> buckets, int units, const Deal& deal, int rank,
                             Pass pass);

}  // namespace lockstep
