#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/models/initial_value.h"
#include "worker/engine/state/buffers.h"
#include "worker/engine/state/parameters.h"
#include "worker/engine/state/rank_layout.h"

namespace lockstep {

// The parameters and buffers that one rank holds, and how they make up the model's tensors. See
// RankLayout for `index` and `entry`.
class ModelState {
 public:
  // Gives, for each entry, a tensor that is sharded as that entry is: the entry itself, its
  // gradient, or a tensor of its optimizer state.
  using ByEntry = std::function<DistributedTensor(int entry)>;

  // Collective. The tensors have no values until Load. `layout` must outlive the state.
  ModelState(const RankLayout& layout, std::vector<Bucket> buckets,
             std::optional<at::ScalarType> autocast, uint64_t seed);

  const RankLayout& layout() const { return layout_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  Buffers& buffers() { return buffers_; }
  const Buffers& buffers() const { return buffers_; }

  // The entries of a parameter that this rank holds a shard of, in the order of their slices. There
  // are none if no unit of the rank's pipeline stage reads the parameter.
  const std::vector<int>& EntriesOf(int index) const { return parameter_entries_[index]; }

  // Sets this rank's elements of a model tensor, and reads no others. `copies` has one value for
  // all copies of a buffer, or one for each.
  absl::Status Load(int index, const std::vector<InitialValue>& copies);
  // Sets `flat`, which is sharded as `entry` is, to its elements of `value`.
  absl::Status Fill(int entry, const InitialValue& value, const DistributedTensor& flat) const;

  // The elements that this rank owns of a model tensor, or of a tensor that is sharded as that one
  // is. Every element has exactly one owner in the mesh, so a checkpoint or a norm takes it once.
  Share ShareOf(int index, int copy) const;
  Share ShareOf(int index, const ByEntry& tensors) const;

  // The elements of such a tensor of a parameter that this rank holds, whether it owns them or not.
  Share HeldOf(int index, const ByEntry& tensors) const;

 private:
  Share InWholeTensor(int entry, Share ranges) const;

  const RankLayout& layout_;
  const uint64_t seed_;
  Parameters parameters_;
  Buffers buffers_;
  // These are by index.
  std::vector<std::vector<int>> entries_;
  std::vector<std::vector<int>> parameter_entries_;
  std::vector<std::vector<int>> owned_entries_;
};

}  // namespace lockstep
