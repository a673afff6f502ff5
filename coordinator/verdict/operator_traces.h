// Compares the traces of two replays. Pure functions.
#pragma once

#include <optional>
#include <set>
#include <span>

#include "lockstep/v1/report.pb.h"

namespace lockstep {

// One for each rank.
using Traces = std::span<const v1::Trace>;

struct Culprit {
  v1::Difference::Operator op;
  // The candidate's ranks on which it differs; empty if that cannot be told.
  std::set<int> ranks;
};

enum class Likeness : uint8_t {
  kBits,   // The runs do the same arithmetic.
  kTiles,  // They are twins with one cut, whose tiles agree but for rounding.
  kWhole,  // They are twins with two cuts, whose whole tensors do.
};

// The first operator whose results differ, in forward alone or in any pass.
std::optional<Culprit> FirstOperator(Traces reference, Traces candidate, Likeness likeness,
                                     bool only_forward);

// The candidate's pieces of the tensor that differed, in the order of its ranks.
std::vector<v1::Checkpoint::Piece> PiecesOf(Traces candidate);

struct Shards {
  int holders = 0;
  std::set<int> differing;
};

// Which of the candidate's ranks have pieces that are further than `tolerance` from the
// reference's; with a tolerance of 0, pieces with other bits.
Shards CompareShards(Traces reference, Traces candidate, double tolerance);

// The mean of the tiles' own mean losses, if there are several.
std::optional<double> MeanOfMeans(Traces traces);

}  // namespace lockstep
