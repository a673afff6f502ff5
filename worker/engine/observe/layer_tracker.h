#pragma once

#include <memory>
#include <set>
#include <vector>

#include "lockstep/v1/job.pb.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// Records memory layer by layer as one tile runs. A layer is the consecutive nodes of one module
// within a unit.
class LayerTracker {
 public:
  // `graph` must outlive the tracker, and the tracker the tile's backward.
  LayerTracker(const Graph& graph, at::Device device);

  void AddGathered(int64_t bytes) { gathered_ += bytes; }
  void set_cumulative(int64_t bytes) { cumulative_ = bytes; }

  // Around each node, with the values that have died released before After. A rerun leaves no
  // forward records, but its backward is followed.
  void Before(int node, const Values& values);
  void After(int node, const Unit& unit, const Values& values, bool is_rerun);

  v1::MemoryProfile Summarised() const;

 private:
  struct Layer;

  v1::MemoryProfile::Record& AddRecord(const Layer& layer, v1::MemoryProfile::Direction direction);
  void FollowBackward(const std::shared_ptr<Layer>& layer, const std::vector<at::Tensor>& outputs);

  const Graph& graph_;
  at::Device device_;
  std::set<ValueId> parameters_;
  int64_t gathered_ = 0;
  int64_t cumulative_ = 0;
  std::shared_ptr<Layer> forward_;
  std::shared_ptr<Layer> backward_;
  v1::MemoryProfile profile_;
};

}  // namespace lockstep
