#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

#include "worker/engine/mesh/mesh.h"
#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// Gives elements [begin, begin + length) of one tile's gradient of a bucket, in new memory.
using GradientSource = std::function<at::Tensor(int64_t begin, int64_t length)>;

// Sums one step's gradients of one bucket over all tiles and uses, and leaves each rank the total
// of its shard. The first five methods are the actions of the same names in schedule.h.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // `gradient` is null in a round with no tile.
  virtual void Scatter(int round, int unit, const GradientSource& gradient) = 0;
  virtual void Relay() {}
  virtual void Fold(int round, int unit) = 0;
  virtual void Combine() = 0;
  virtual void Spread() = 0;
  virtual at::Tensor Finish() = 0;
};

struct ReducerSetting {
  const Mesh& mesh;  // The data mesh.
  Deal deal;
  int64_t elements = 0;  // Of the bucket.
  at::TensorOptions options;
  // The stages that hold the bucket, and which of them has each use, from the last unit to the
  // first.
  Communicator& stages;
  std::vector<int> users;
};

// Adds in the tree's order: over tiles for each use, then over uses from the last unit to the
// first.
std::unique_ptr<Reducer> MakeOrderedReducer(const ReducerSetting& setting);

// Collective over the data mesh. Sets the `relays` flags of `pace` as ordered sums need them.
void FindRelays(const Mesh& mesh, const Deal& deal, Pace& pace);

// Adds with the backend's reduce-scatter and all-reduce.
std::unique_ptr<Reducer> MakeNativeReducer(const ReducerSetting& setting);

}  // namespace lockstep
