#pragma once

#include <map>
#include <vector>

#include "worker/engine/graph/flow.h"
#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/schedule/schedule.h"
#include "worker/engine/state/rank_layout.h"

namespace lockstep {

// A rank's parameters, as under FSDP: its shard of each bucket that its pipeline stage reads, and
// the whole bucket while that is all-gathered. A `parameter` is an entry of the graph's state.
class Parameters {
 public:
  // The shards start as zeros. `autocast` is the type in which buckets with `is_narrow` are
  // all-gathered. `layout` must outlive this.
  Parameters(const RankLayout& layout, std::vector<Bucket> buckets,
             std::optional<at::ScalarType> autocast);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  at::TensorOptions options(int bucket) const { return shards_[bucket].options(); }
  bool Holds(int parameter) const { return places_.contains(parameter); }
  bool HoldsBucket(int bucket) const { return shards_[bucket].defined(); }
  int BucketOf(int parameter) const { return places_.at(parameter).bucket; }

  // The shards of the buckets that this rank holds.
  std::vector<at::Tensor> Shards() const;

  // Returns the parameter's stored elements as a 1-D tensor, whose block is a view of this rank's
  // shard.
  DistributedTensor Flat(int parameter) const {
    return Flat(parameter, shards_[BucketOf(parameter)]);
  }
  // Returns the parameter's part of `shard`, which is laid out as the bucket's shard. The bucket's
  // gradient is such a tensor.
  DistributedTensor Flat(int parameter, const at::Tensor& shard) const;

  // The size of the all-gathered bucket without its padding, or 0 if it needs no all-gather.
  int64_t GatheredBytes(int bucket) const;
  // These start a bucket's all-gather, and wait for it.
  void StartGather(int bucket);
  void AwaitGather(int bucket) { gathers_[bucket].Wait(); }
  // Frees the all-gathered bucket. Autograd keeps the tensors that it saved, so this takes the
  // memory from under them. The next all-gather refills the same storage.
  void Free(int bucket);
  // Returns a tensor with the parameter's shape, over its memory in the all-gathered bucket.
  at::Tensor Whole(int parameter) const;

 private:
  struct Place {
    int bucket = 0;
    int64_t offset = 0;
  };

  bool Frees(int bucket) const { return DealOf(buckets_[bucket], layout_.deal).frees_parameters(); }
  // The ranks that shard a bucket.
  Communicator& GroupOf(int bucket) const {
    return buckets_[bucket].is_stack ? stack_group_ : group_;
  }

  const RankLayout& layout_;
  const Graph& graph_;
  Communicator& group_;
  Communicator& stack_group_;
  std::vector<Bucket> buckets_;
  std::map<int, Place> places_;
  std::vector<at::Tensor> wholes_;
  std::vector<at::Tensor> shards_;  // Views of `wholes_`, unless those are freed or narrow.
  std::vector<Transfer> gathers_;
};

}  // namespace lockstep
