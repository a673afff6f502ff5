#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "worker/engine/comm/connect.h"

namespace lockstep {

// An n-dimensional array of ranks, filled row-major, as one of its ranks sees it.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
  };

  // Blocks until all ranks have made theirs.
  Mesh(std::vector<Axis> axes, int rank, at::Device device, const Connector& connect);
  // Tensors and sessions point to their mesh.
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  const std::vector<Axis>& axes() const { return axes_; }
  int rank() const { return world_.rank(); }
  int coordinate(size_t axis) const { return coordinates_.at(axis); }
  at::Device device() const { return device_; }

  Communicator& world() { return world_; }
  // The ranks that differ from this one only along the named axis, in the order of that axis.
  Communicator& group(std::string_view name);

 private:
  std::vector<Axis> axes_;
  std::vector<int> coordinates_;
  at::Device device_;
  Communicator world_;
  std::vector<Communicator> groups_;
};

}  // namespace lockstep
