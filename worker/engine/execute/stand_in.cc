#include "worker/engine/execute/stand_in.h"

#include <ATen/ops/full.h>

#include <algorithm>

namespace lockstep {

Tile MakeStandIn(const Graph& graph, int64_t least_length, at::Device device) {
  // Two rows of the inputs make a sample under DPO too.
  Tile tile = {.rows = 1, .inputs = {}};
  for (const Input& input : graph.inputs) {
    std::vector<int64_t> shape;
    for (const Bounds& size : input.shape) {
      const int64_t wanted = std::max<int64_t>(shape.empty() ? 0 : least_length, 2);
      shape.push_back(std::clamp(wanted, size.least, size.most));
    }
    const int64_t element = std::clamp<int64_t>(1, input.elements.least, input.elements.most);
    tile.on_host.push_back(at::full(shape, element, input.dtype));
    tile.inputs.push_back(tile.on_host.back().to(device));
  }
  return tile;
}

}  // namespace lockstep
