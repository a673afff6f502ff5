// Compares the operator traces of two replays, to find the operator or the ranks at which the runs
// part. These are pure functions.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "lockstep/v1/report.pb.h"

namespace lockstep {

// The operator traces of one replay, one for each rank.
using OperatorTraces = std::span<const v1::Trace>;

// How closely the values of two correct runs match.
enum class ExpectedMatch : uint8_t {
  // The runs do the same arithmetic, so each tile has the same bits.
  kBits,
  // The runs are twins with the same cut, so each tile is equal up to rounding.
  kTiles,
  // The runs are twins with different cuts, so only whole tensors are equal up to rounding.
  kWholeTensors,
};

struct DifferingOperator {
  v1::Difference::Operator op;
  // The candidate's ranks on which its results differ. Empty if only whole tensors were compared.
  std::set<int> ranks;
};

// Finds the first operator whose results differ, in the order in which a step runs them.
std::optional<DifferingOperator> FirstDifferingOperator(OperatorTraces reference,
                                                        OperatorTraces candidate,
                                                        ExpectedMatch match, bool only_forward);

// Returns the pieces that the candidate's ranks hold of the tensor that differed, in rank order.
std::vector<v1::Checkpoint::Piece> PiecesOf(OperatorTraces candidate);

struct ShardComparison {
  // How many of the candidate's ranks hold a piece of the tensor.
  int holders = 0;
  // The ranks whose piece differs from the reference's.
  std::set<int> differing;
};

// Compares the tensor that differed piece by piece. A piece differs if its distance is above
// `tolerance`, or, with a tolerance of 0, if its bits differ.
ShardComparison CompareShards(OperatorTraces reference, OperatorTraces candidate, double tolerance);

// Returns the unweighted mean of the micro-batches' mean losses, if there are at least two.
std::optional<double> MeanOfMeans(OperatorTraces traces);

}  // namespace lockstep
