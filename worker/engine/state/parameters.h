#pragma once

#include <map>
#include <vector>

#include "worker/engine/graph/flow.h"
#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// A rank's shard of each bucket of its stage, and the whole bucket while it is gathered.
class Parameters {
 public:
  // The shards start as zeros. `mesh` is the data mesh, and `autocast` the type of narrow buckets.
  // `graph` must outlive this.
  Parameters(const Mesh& mesh, const Graph& graph, std::vector<Bucket> buckets, const Deal& deal,
             const Stage& stage, std::optional<at::ScalarType> autocast);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  at::TensorOptions options(int bucket) const { return shards_[bucket].options(); }
  bool Holds(int parameter) const { return places_.contains(parameter); }
  bool HoldsBucket(int bucket) const { return shards_[bucket].defined(); }
  int BucketOf(int parameter) const { return places_.at(parameter).bucket; }

  // Of the buckets that it holds.
  std::vector<at::Tensor> Shards() const;

  // The parameter as a 1-D tensor, whose block is a view of this rank's shard.
  DistributedTensor Flat(int parameter) const {
    return Flat(parameter, shards_[BucketOf(parameter)]);
  }
  // The same within another vector that is laid out as the bucket's shard, such as its gradient.
  DistributedTensor Flat(int parameter, const at::Tensor& shard) const;

  // What an all-gather of the bucket gives, without padding; 0 if there is none.
  int64_t GatheredBytes(int bucket) const;
  void StartGather(int bucket);
  // Autograd keeps the tensors that it saved, so this takes the memory from under them. The next
  // gather refills the same storage.
  void Free(int bucket);
  void AwaitGather(int bucket) { gathers_[bucket].Wait(); }
  // A new tensor over the parameter's place in the whole bucket.
  at::Tensor Whole(int parameter) const;

 private:
  struct Place {
    int bucket = 0;
    int64_t offset = 0;
  };

  Mesh mesh_;
  const Graph& graph_;
  Communicator& group_;
  bool frees_;
  std::vector<Bucket> buckets_;
  std::map<int, Place> places_;
  std::vector<at::Tensor> wholes_;
  std::vector<at::Tensor> shards_;  // Views of `wholes_`, unless those are freed or narrow.
  std::vector<Transfer> gathers_;
};

}  // namespace lockstep
