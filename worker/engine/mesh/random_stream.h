#pragma once

#include <cstdint>

#include "worker/engine/kernels/formulas.h"
#include "worker/engine/mesh/distributed_tensor.h"

namespace lockstep {

// Draws random tensors in which each element is a function of the seed, a counter and the element's
// global index, so that sharding changes no value. Each fill advances the counter by one, also on a
// rank whose block is empty.
class RandomStream {
 public:
  explicit RandomStream(uint64_t seed) : key_{.seed = seed} {}
  // The stream of one random site in one training step. Step 0 is the initialisation.
  RandomStream(uint64_t seed, int64_t step, int64_t site)
      : key_{seed, static_cast<uint64_t>(step) << 32 | static_cast<uint64_t>(site)} {}

  RandomKey key() const { return key_; }

  // `ranges` are this rank's elements of one tensor.
  void Fill(const std::vector<ElementRange>& ranges, Distribution of);

 private:
  RandomKey key_;
};

}  // namespace lockstep
