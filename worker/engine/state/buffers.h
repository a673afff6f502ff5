#pragma once

#include <map>
#include <utility>

#include "worker/engine/graph/call.h"
#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// A rank's constants, and its tiles' copies of the written buffers.
class Buffers {
 public:
  // They start uninitialised. `mesh` is the data mesh. `graph` must outlive this.
  Buffers(const Mesh& mesh, const Graph& graph, const Deal& deal);

  // Buffer `index` of the graph's state, as a 1-D tensor. A constant has only copy 0; a written
  // buffer has a copy for each tile, which lies on that tile's rank alone.
  DistributedTensor Flat(int index, int copy) const;
  int Copies(int index) const;
  std::vector<at::Tensor> Held() const;

  void Bind(int tile, Values& values) const;

  // Sends tile 0's written buffers to all ranks. Collective.
  void ShareFirstTile();
  // Makes every tile's saved buffers those of tile 0. Collective.
  void Broadcast();
  // Binds throwaway copies of the shared buffers.
  void BindShared(Values& values) const;

 private:
  Mesh mesh_;
  const Graph& graph_;
  Deal deal_;
  // By index and copy, with the buffer's own shape.
  std::map<std::pair<int, int>, at::Tensor> held_;
  std::map<int, at::Tensor> shared_;
};

}  // namespace lockstep
