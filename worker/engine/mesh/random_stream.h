#pragma once

#include <cstdint>

#include "worker/engine/kernels/formulas.h"
#include "worker/engine/mesh/distributed_tensor.h"

namespace lockstep {

// Random tensors whose every element is a function of the seed, a counter and the element's global
// index, and so of no layout. Each fill takes one count, on ranks with an empty block too.
class RandomStream {
 public:
  explicit RandomStream(uint64_t seed) : key_{.seed = seed} {}
  // The stream at random operation `site` of a training step. Step 0 is the initialisation.
  RandomStream(uint64_t seed, int64_t step, int64_t site)
      : key_{seed, static_cast<uint64_t>(step) << 32 | static_cast<uint64_t>(site)} {}

  RandomKey key() const { return key_; }

  // `runs` are this rank's elements of one tensor.
  void Fill(const std::vector<Run>& runs, Distribution of);

 private:
  RandomKey key_;
};

}  // namespace lockstep
