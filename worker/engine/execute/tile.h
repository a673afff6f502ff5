#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace lockstep {

// The inputs of one micro-batch.
struct Tile {
  // Where its samples lie in the step's whole batch.
  int64_t first_row = 0;
  int64_t rows = 0;
  // One tensor for each input of the graph, on the mesh's device. An optional input that the data
  // lacks is undefined.
  std::vector<at::Tensor> inputs;
  // Optional copies of `inputs` in host memory. With them, the host counts the targets itself and
  // need not wait for a GPU.
  std::vector<at::Tensor> on_host = {};
};

}  // namespace lockstep
