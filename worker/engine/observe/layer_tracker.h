#pragma once

#include <memory>
#include <set>
#include <vector>

#include "lockstep/v1/job.pb.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// Records the memory that one micro-batch uses, layer by layer, for the job's memory profile. A
// layer is the consecutive nodes of one module within a unit.
class LayerTracker {
 public:
  // `graph` must outlive the tracker, and the tracker must outlive the micro-batch's backward.
  LayerTracker(const Graph& graph, at::Device device);

  // Counts the bytes of an all-gather towards the next layer that has parameters.
  void AddGathered(int64_t bytes) { gathered_ += bytes; }
  // Sets the bytes of all-gathered parameters that are held while the current unit runs.
  void set_cumulative(int64_t bytes) { cumulative_ = bytes; }

  // Call these around each node, and release the values that are no longer needed before After. A
  // recomputed forward adds no records, but its backward does.
  void Before(int node, const Values& values);
  void After(int node, const Unit& unit, const Values& values, bool is_rerun);

  // Returns the records, with their summary.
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
