// Parameters are gathered and their gradients summed in flat vectors, called buckets.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// How a parameter is used. Only parameters that agree in all of it share a bucket, so a tied weight
// has one of its own.
struct Usage {
  auto operator<=>(const Usage&) const = default;

  std::vector<int> units;  // That read it, in rising order.
  // The units during which it is whole: those, and the others of its gather group.
  std::vector<int> held;
  bool trainable = true;
  // Whether it stays whole from a forward to its backward.
  bool stays = false;
  // Whether it is gathered in the 16-bit type of autocast.
  bool is_narrow = false;
};

struct ParameterUse {
  int parameter = 0;
  int64_t elements = 0;
  Usage usage;
};

struct Bucket : Usage {
  struct Member {
    int parameter = 0;
    int64_t offset = 0;  // A multiple of kBlock, so that alignment does not depend on the mesh.
    int64_t elements = 0;
  };

  std::vector<Member> members = {};
  // With padding, which gives every rank a whole number of blocks.
  int64_t elements = 0;
};

// A bucket has at most `capacity` elements before its last padding, or one member.
std::vector<Bucket> MakeBuckets(std::span<const ParameterUse> parameters, int ranks,
                                int64_t capacity = INT64_MAX);

}  // namespace lockstep
