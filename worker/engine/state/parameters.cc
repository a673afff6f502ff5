#include "worker/engine/state/parameters.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "worker/engine/mesh/axes.h"

namespace lockstep {

Parameters::Parameters(const Mesh& mesh, const Graph& graph, std::vector<Bucket> buckets,
                       const Deal& deal, const Stage& stage, std::optional<at::ScalarType> autocast)
    : mesh_(mesh),
      graph_(graph),
      group_(mesh.group(kShardAxis)),
      frees_(deal.frees_parameters()),
      buckets_(std::move(buckets)),
      wholes_(buckets_.size()),
      shards_(buckets_.size()),
      gathers_(buckets_.size()) {
  for (int index = 0; index < std::ssize(buckets_); ++index) {
    const Bucket& bucket = buckets_[index];
    if (std::ranges::count(stage.HoldersOf(bucket), stage.index()) == 0) continue;
    for (const Bucket::Member& member : bucket.members)
      places_[member.parameter] = {index, member.offset};
    const auto options =
        at::TensorOptions(graph.state[bucket.members[0].parameter].dtype).device(mesh.device());
    const int64_t length = bucket.elements / group_.size();
    wholes_[index] = at::zeros({frees_ ? 0 : bucket.elements},
                               bucket.is_narrow ? options.dtype(autocast) : options);
    shards_[index] = frees_ || bucket.is_narrow
                         ? at::zeros({length}, options)
                         : wholes_[index].narrow(0, group_.rank() * length, length);
  }
}

DistributedTensor Parameters::Flat(int parameter, const at::Tensor& shard) const {
  const int64_t elements = graph_.state[parameter].elements();
  const int64_t offset = places_.at(parameter).offset;
  const int64_t length = shard.numel();
  std::vector<int64_t> boundaries(group_.size() + 1);
  for (int64_t i = 0; i < std::ssize(boundaries); ++i) {
    boundaries[i] = std::clamp<int64_t>(i * length - offset, 0, elements);
  }
  const int own = group_.rank();
  at::Tensor local = shard.narrow(0, std::clamp<int64_t>(offset - own * length, 0, length),
                                  boundaries[own + 1] - boundaries[own]);
  return {mesh_,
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
  if (group_.size() == 1 || !HoldsBucket(bucket)) return 0;
  int64_t elements = 0;
  for (const Bucket::Member& member : buckets_[bucket].members) elements += member.elements;
  return elements * wholes_[bucket].element_size();
}

void Parameters::StartGather(int bucket) {
  at::Tensor& whole = wholes_[bucket];
  const int64_t length = shards_[bucket].numel();
  if (frees_) {
    const c10::Storage& storage = whole.storage();
    const size_t bytes = buckets_[bucket].elements * whole.element_size();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
    whole = whole.as_strided({buckets_[bucket].elements}, {1}, 0);
  }
  if (frees_ || buckets_[bucket].is_narrow)
    whole.narrow(0, group_.rank() * length, length).copy_(shards_[bucket]);
  gathers_[bucket] = group_.AllGather(whole);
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
  return at::empty({0}, whole.options())
      .set_(whole.storage(), place.offset, graph_.state[parameter].shape);
}

}  // namespace lockstep
