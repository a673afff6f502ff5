#include "worker/engine/state/parameters.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "worker/engine/mesh/axes.h"

namespace lockstep {

Parameters::Parameters(const RankLayout& layout, std::vector<Bucket> buckets,
                       std::optional<at::ScalarType> autocast)
    : layout_(layout),
      graph_(layout.part.graph),
      group_(layout.data_mesh.group(kShardAxis)),
      stack_group_(layout.stack_mesh.group(kShardAxis)),
      buckets_(std::move(buckets)),
      wholes_(buckets_.size()),
      shards_(buckets_.size()),
      gathers_(buckets_.size()) {
  for (int index = 0; index < std::ssize(buckets_); ++index) {
    const Bucket& bucket = buckets_[index];
    if (std::ranges::count(layout.stage.HoldersOf(bucket), layout.stage.index()) == 0) continue;
    for (const Bucket::Member& member : bucket.members)
      places_[member.parameter] = {index, member.offset};
    const auto options = at::TensorOptions(graph_.state[bucket.members[0].parameter].dtype)
                             .device(layout.mesh.device());
    const int64_t length = bucket.elements / GroupOf(index).size();
    wholes_[index] = at::zeros({Frees(index) ? 0 : bucket.elements},
                               bucket.is_narrow ? options.dtype(autocast) : options);
    shards_[index] = Frees(index) || bucket.is_narrow
                         ? at::zeros({length}, options)
                         : wholes_[index].narrow(0, GroupOf(index).rank() * length, length);
  }
}

DistributedTensor Parameters::Flat(int parameter, const at::Tensor& shard) const {
  const int64_t elements = graph_.state[parameter].stored_elements();
  const auto [bucket, offset] = places_.at(parameter);
  const int64_t length = shard.numel();
  std::vector<int64_t> boundaries(GroupOf(bucket).size() + 1);
  for (int64_t i = 0; i < std::ssize(boundaries); ++i) {
    boundaries[i] = std::clamp<int64_t>(i * length - offset, 0, elements);
  }
  const int own = GroupOf(bucket).rank();
  at::Tensor local = shard.narrow(0, std::clamp<int64_t>(offset - own * length, 0, length),
                                  boundaries[own + 1] - boundaries[own]);
  return {layout_.MeshOf(buckets_[bucket]),
          {elements},
          {Placement::Replicate(), Placement::Shard(0, boundaries)},
          std::move(local)};
}

std::vector<at::Tensor> Parameters::Shards() const {
  std::vector<at::Tensor> held;
  std::ranges::copy_if(shards_, std::back_inserter(held), &at::Tensor::defined);
  return held;
}

int64_t Parameters::GatheredBytes(int bucket) const {
  if (GroupOf(bucket).size() == 1 || !HoldsBucket(bucket)) return 0;
  int64_t elements = 0;
  for (const Bucket::Member& member : buckets_[bucket].members) elements += member.elements;
  return elements * wholes_[bucket].element_size();
}

void Parameters::StartGather(int bucket) {
  at::Tensor& whole = wholes_[bucket];
  const int64_t length = shards_[bucket].numel();
  if (Frees(bucket)) {
    const c10::Storage& storage = whole.storage();
    const size_t bytes = buckets_[bucket].elements * whole.element_size();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
    whole = whole.as_strided({buckets_[bucket].elements}, {1}, 0);
  }
  if (Frees(bucket) || buckets_[bucket].is_narrow)
    whole.narrow(0, GroupOf(bucket).rank() * length, length).copy_(shards_[bucket]);
  gathers_[bucket] = GroupOf(bucket).AllGather(whole);
}

void Parameters::Free(int bucket) {
  AwaitGather(bucket);
  const c10::Storage& storage = wholes_[bucket].storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(0));
  storage.set_nbytes(0);
}

at::Tensor Parameters::Whole(int parameter) const {
  const Place& place = places_.at(parameter);
  // A view would share the bucket's version counter, and autograd would object to the next
  // all-gather.
  const at::Tensor& whole = wholes_[place.bucket];
  const State& state = graph_.state[parameter];
  c10::DimVector strides = c10::contiguous_strides(state.shape);
  if (state.is_stack) strides[0] = state.stored_elements() / state.shape[0];
  return at::empty({0}, whole.options()).set_(whole.storage(), place.offset, state.shape, strides);
}

}  // namespace lockstep
