// Parameters are all-gathered, and their gradients summed, in flat vectors called buckets.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/schedule/deal.h"

namespace lockstep {

// How a parameter is used. Only parameters that agree in every field share a bucket, so a tied
// weight gets a bucket of its own.
struct Usage {
  auto operator<=>(const Usage&) const = default;

  // The units that read the parameter, in rising order.
  std::vector<int> units;
  // The units during which the parameter is held whole: those that read it, and any others that are
  // all-gathered together with them.
  std::vector<int> held;
  bool trainable = true;
  // Whether the parameter stays whole from a forward to its backward.
  bool stays_gathered = false;
  // Whether the parameter is all-gathered in the 16-bit type of autocast.
  bool is_narrow = false;
  // Tells the dtypes in which parameters are stored apart.
  int dtype = 0;
  // Whether the parameter is a stack of experts, which only the ranks with those experts share.
  bool is_stack = false;
};

// One parameter, by its index in the graph's state, with its size and usage.
struct ParameterUse {
  int parameter = 0;
  int64_t elements = 0;
  Usage usage;
};

// Parameters of the same usage, laid out one after another in a flat vector.
struct Bucket : Usage {
  struct Member {
    int parameter = 0;
    int64_t offset = 0;  // A multiple of kBlock, so that alignment does not depend on the mesh.
    int64_t elements = 0;
  };

  std::vector<Member> members = {};
  // The bucket's length, padded so that each rank's shard is a multiple of kBlock.
  int64_t elements = 0;
};

// The deal among the ranks that hold a bucket.
inline Deal DealOf(const Bucket& bucket, const Deal& deal) {
  return bucket.is_stack ? deal.ForStacks() : deal;
}

// Puts the parameters into buckets that will be sharded over `ranks` ranks. A bucket has at most
// `capacity` elements before its final padding, unless it has only one member. A stack gets a
// bucket of its own, so that its gradient needs no packing.
std::vector<Bucket> MakeBuckets(std::span<const ParameterUse> parameters, int ranks,
                                int64_t capacity = INT64_MAX);

}  // namespace lockstep
