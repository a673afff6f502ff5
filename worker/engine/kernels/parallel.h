// Runs a loop on LibTorch's threads.
#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdint>

namespace lockstep {

// Fewer elements than this are not worth waking another thread for.
inline constexpr int64_t kElementsPerThread = 1 << 14;

// Calls body(begin, end) for ranges that make up [0, count). Each item has about `elements` to work
// on. `body` may neither throw nor call an operator.
//
// at::parallel_for would run on one thread here: it is a template that needs the caller to be
// compiled with OpenMP, which would tie us to one of its runtimes.
template <typename Body>
void InParallel(int64_t count, int64_t elements, Body body) {
  const auto call = [](int64_t begin, int64_t end, void* erased) {
    (*static_cast<Body*>(erased))(begin, end);
  };
  const int64_t least = std::max<int64_t>(kElementsPerThread / std::max<int64_t>(elements, 1), 1);
  TORCH_CHECK(torch_parallel_for(0, count, least, call, &body) == AOTI_TORCH_SUCCESS,
              "a parallel loop failed");
}

}  // namespace lockstep
