#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "worker/engine/comm/connect.h"

namespace lockstep {

// This process's rank, its device, and the process groups that it has joined.
class Process {
 public:
  // `hosts` gives each rank's host a number. It is optional, and lets sums send fewer bytes between
  // hosts.
  Process(int rank, at::Device device, Connector connect, std::vector<int> hosts = {})
      : rank_(rank), device_(device), connect_(std::move(connect)), hosts_(std::move(hosts)) {}
  // Meshes point to their process.
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  int rank() const { return rank_; }
  at::Device device() const { return device_; }

  // Returns the group of `ranks`, in that order. The first call blocks until all of them have made
  // the same call. Groups with another `purpose` are independent, so their collectives may
  // interleave.
  Communicator& Group(const std::vector<int>& ranks, const std::string& purpose = "");

  // How many collectives this rank has started.
  int64_t collectives() const;

 private:
  int rank_;
  at::Device device_;
  Connector connect_;
  std::vector<int> hosts_;
  std::map<std::string, Communicator> groups_;
};

// An n-dimensional array of ranks, filled row-major, as one process sees it. Making one needs no
// communication, and a copy is cheap.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
  };

  // `ranks` are 0, 1, ... by default, and need not include this process. `process` must outlive the
  // mesh.
  Mesh(Process& process, std::vector<Axis> axes, std::vector<int> ranks = {});

  const std::vector<Axis>& axes() const { return axes_; }
  size_t AxisOf(std::string_view name) const;
  at::Device device() const { return process_->device(); }
  bool is_member() const { return index_.has_value(); }

  // Only members may call the methods below. This one returns the process's position in the array,
  // which by default is its rank.
  int rank() const;
  int coordinate(size_t axis) const;
  int coordinate(std::string_view name) const { return coordinate(AxisOf(name)); }

  // Returns the mesh in which each rank has the position of the one `steps` after it.
  Mesh Rotated(int steps) const;
  // Returns the same ranks in the same order, under other axes.
  Mesh Reshaped(std::vector<Axis> axes) const { return {*process_, std::move(axes), ranks_}; }
  // Returns the mesh of the named axes that contains this rank.
  Mesh SubMesh(const std::vector<std::string>& names) const;

  // The group of all the mesh's ranks.
  Communicator& world(const std::string& purpose = "") const;
  // The group of ranks that differ from this one only along an axis: all, or those at
  // `coordinates`.
  Communicator& group(size_t axis, std::vector<int> coordinates = {},
                      const std::string& purpose = "") const;
  Communicator& group(std::string_view name) const { return group(AxisOf(name)); }

 private:
  int Stride(size_t axis) const;

  Process* process_;
  std::vector<Axis> axes_;
  std::vector<int> ranks_;
  std::optional<int> index_;
};

}  // namespace lockstep
