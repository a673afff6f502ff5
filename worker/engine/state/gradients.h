#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "worker/engine/state/model_state.h"

namespace lockstep {

// Gradients of single micro-batches that no reducer has taken yet: by round and unit, and then by
// entry.
using Unreduced = std::map<std::pair<int, int>, std::map<int, at::Tensor>>;

// The gradients that a rank has accumulated since the last update.
class Gradients {
 public:
  // `state` must outlive the gradients.
  explicit Gradients(const ModelState& state)
      : state_(state), has_gradient_(state.layout().whole.state.size()) {}

  // Adds the result of a backward pass. `shards` holds this rank's shard of each bucket's gradient,
  // times `loss_scale`, and `reached` the entries that the pass reached in this pipeline stage.
  // Collective.
  void Add(const std::map<int, at::Tensor>& shards, const std::set<int>& reached,
           double loss_scale);
  void Clear();

  // Whether a model tensor has a gradient. All ranks give the same answer.
  bool Has(int index) const { return has_gradient_[index]; }
  bool empty() const;
  // The reduced gradient of each entry that has one, sharded as its parameter is.
  const std::map<int, DistributedTensor>& by_entry() const { return by_entry_; }
  Unreduced& unreduced() { return unreduced_; }

  // By index, the elements of each gradient that this rank owns.
  std::map<int, Share> Shares() const;

 private:
  const ModelState& state_;
  std::vector<bool> has_gradient_;
  std::map<int, DistributedTensor> by_entry_;
  Unreduced unreduced_;
};

}  // namespace lockstep
