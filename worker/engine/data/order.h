#pragma once

#include <cstdint>
#include <optional>

namespace lockstep {

// The sample at `position` of the endless sequence in which epochs follow one another. With a seed,
// each epoch is a new permutation of the `samples`, which takes no memory.
int64_t SampleAt(int64_t position, int64_t samples, std::optional<uint64_t> seed);

}  // namespace lockstep
