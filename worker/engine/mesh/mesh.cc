#include "worker/engine/mesh/mesh.h"

#include <algorithm>

namespace lockstep {

Mesh::Mesh(std::vector<Axis> axes, int rank, at::Device device, const Connector& connect)
    : axes_(std::move(axes)), device_(device) {
  int ranks = 1;
  for (const Axis& axis : axes_) ranks *= axis.size;
  TORCH_CHECK(rank >= 0 && rank < ranks, "rank ", rank, " is not in a mesh of ", ranks);
  if (ranks > 1) world_ = connect("world", rank, ranks);

  int stride = ranks;
  for (const Axis& axis : axes_) {
    stride /= axis.size;
    const int coordinate = coordinates_.emplace_back(rank / stride % axis.size);
    const std::string name = axis.name + "-" + std::to_string(rank - coordinate * stride);
    const bool is_trivial = axis.size == 1 || axis.size == ranks;
    groups_.push_back(is_trivial ? Communicator() : connect(name, coordinate, axis.size));
  }
}

Communicator& Mesh::group(std::string_view name) {
  const auto axis = std::ranges::find(axes_, name, &Axis::name);
  TORCH_CHECK(axis != axes_.end(), "the mesh has no axis ", name);
  return axis->size == world_.size() ? world_ : groups_[axis - axes_.begin()];
}

}  // namespace lockstep
