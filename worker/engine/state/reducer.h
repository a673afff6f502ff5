#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

#include "worker/engine/state/model_state.h"

namespace lockstep {

// Gives elements [begin, begin + length) of a round's gradient of a bucket, in memory that the
// caller may keep and overwrite. A rank has one such gradient for each subtree of Deal::TilesIn.
// Except for stacks, that is one micro-batch.
using GradientSource = std::function<at::Tensor(size_t subtree, int64_t begin, int64_t length)>;

// Sums one pass's gradients of one bucket, over all micro-batches and all units that use it, and
// leaves each rank the total of its shard. Each method but Finish carries out the action of its
// name in schedule.h.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // `gradient` is null in a round in which this rank has no micro-batch.
  virtual void ReduceScatter(int round, int unit, const GradientSource& gradient) = 0;
  virtual void StartSecondHop() {}
  virtual void Accumulate(int round, int unit) = 0;
  virtual void ReduceAcrossGroups() = 0;
  virtual void AllGatherTotal() = 0;
  // Waits for the last transfer, and returns this rank's shard of the total.
  virtual at::Tensor Finish() = 0;
};

// Makes the ordered or the native reducer of a bucket. The first call for a bucket is collective.
std::unique_ptr<Reducer> MakeReducer(const ModelState& state, int bucket, bool is_ordered);

struct ReducerSetting {
  const Mesh& mesh;  // The ranks that hold the bucket.
  Deal deal;
  int64_t elements = 0;  // The bucket's length.
  at::TensorOptions options;
  // This rank's peers in the pipeline stages that hold the bucket. Only a tied weight has several.
  Communicator& stages;
  // For each unit that uses the bucket, from the last to the first, the member of `stages` that
  // runs it.
  std::vector<int> users;
};

// The ordered reducer takes the tree sum over the micro-batches for each use, and then adds the
// uses from the last unit to the first. Its bits do not depend on the mesh.
std::unique_ptr<Reducer> MakeOrderedReducer(const ReducerSetting& setting);

// Tells the schedule which of the ordered reducer's sums take two hops. Collective over the data
// mesh.
void FindTwoHopSums(const RankLayout& layout, ScheduleOptions& schedule_options);

// The native reducer uses the backend's reduce-scatter and all-reduce.
std::unique_ptr<Reducer> MakeNativeReducer(const ReducerSetting& setting);

}  // namespace lockstep
