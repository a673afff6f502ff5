// Parameters are gathered and their gradients summed in flat vectors, called buckets.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// What the schedule knows of a parameter.
struct ParameterUse {
  int parameter = 0;
  int64_t elements = 0;
  std::vector<int> units;  // That read it, in rising order.
  bool trainable = true;
};

// The parameters that the same units read. A tied weight thus has a bucket of its own.
struct Bucket {
  struct Member {
    int parameter = 0;
    int64_t offset = 0;  // A multiple of kBlock, so that alignment does not depend on the mesh.
    int64_t elements = 0;
  };

  std::vector<Member> members;
  std::vector<int> units;
  bool trainable = true;
  // With padding, which gives every rank a whole number of blocks.
  int64_t elements = 0;
};

std::vector<Bucket> MakeBuckets(std::span<const ParameterUse> parameters, int ranks);

}  // namespace lockstep
