#pragma once

#include <map>
#include <utility>

#include "worker/engine/graph/call.h"
#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// A rank's buffers. Every rank has all of each constant buffer. A buffer that the model writes,
// such as a running mean, has a copy for each micro-batch, so that it does not depend on the mesh.
class Buffers {
 public:
  // The buffers start uninitialised. `mesh` is the data mesh. `graph` must outlive this.
  Buffers(const Mesh& mesh, const Graph& graph, const Deal& deal);

  // Returns one copy of the buffer `index` of the graph's state, as a 1-D tensor. A constant has
  // only copy 0. A written buffer's copy lies on the rank that runs the micro-batch of that number.
  DistributedTensor Flat(int index, int copy) const;
  // How many copies the mesh has; 0 for a parameter.
  int Copies(int index) const;
  // All copies on this rank.
  std::vector<at::Tensor> Held() const;

  // Puts a micro-batch's buffers into the values of a training forward.
  void Bind(int tile, Values& values) const;

  // Sends the first micro-batch's written buffers to all ranks, for BindShared. Collective.
  void ShareFirstTile();
  // Puts copies of the shared buffers into the values of an eval forward, whose writes are then
  // lost.
  void BindShared(Values& values) const;
  // Overwrites each micro-batch's persistent buffers with the first one's. Collective.
  void Broadcast();

 private:
  Mesh mesh_;
  const Graph& graph_;
  Deal deal_;
  // The keys are index and copy. Each tensor has its buffer's shape.
  std::map<std::pair<int, int>, at::Tensor> held_;
  std::map<int, at::Tensor> shared_;
};

}  // namespace lockstep
