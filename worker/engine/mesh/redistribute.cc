// The methods of DistributedTensor that communicate.
#include <ranges>
#include <set>

#include "worker/engine/mesh/distributed_tensor.h"

namespace lockstep {
namespace {

at::Tensor Along(const Mesh& mesh, size_t axis, const Move& move, const at::Tensor& local) {
  return Apply(move, {&mesh.group(axis), mesh.axes()[axis].size}, {local})[0];
}

// Returns a tensor that has `values` in forward, and passes its gradient unchanged to `local`.
at::Tensor Relabel(const at::Tensor& local, const at::Tensor& values) {
  at::Tensor result = local.clone();
  result.variable_data().copy_(values.detach());
  return result;
}

}  // namespace

DistributedTensor DistributedTensor::Distribute(const at::Tensor& whole, const Mesh& mesh,
                                                const Placements& placements) {
  const DistributedTensor copies(mesh, whole.sizes().vec(), Placements(placements.size()),
                                 whole.options());
  if (mesh.is_member() && !whole.is_meta())
    mesh.world().Broadcast(copies.local().copy_(whole.detach()), 0).Wait();
  return copies.Redistribute(placements);
}

DistributedTensor DistributedTensor::Replicated(size_t axis) const {
  Placements placements = placements_;
  const Placement old = std::exchange(placements[axis], {});
  const int ranks = mesh_.axes()[axis].size;
  at::Tensor local = local_;
  if (old.dim) {
    local = Along(mesh_, axis, {Move::kGather, cuts_[axis]}, local_);
  } else if (old.reduction == Placement::kSum) {
    local = Along(mesh_, axis, {Move::kReduce}, local_);
  } else if (old.reduction == Placement::kAverage) {
    local = Relabel(local_, Along(mesh_, axis, {Move::kReduce}, local_.detach()).div(ranks));
  } else if (old.reduction) {
    const at::Tensor terms = Along(mesh_, axis, {Move::kGather, Cut::Evenly(0, ranks, ranks)},
                                   local_.detach().unsqueeze(0));
    local = Relabel(local_, old.reduction == Placement::kMin ? terms.amin(0) : terms.amax(0));
  }
  return {mesh_, shape_, placements, local};
}

DistributedTensor DistributedTensor::Placed(size_t axis, const Placement& placement) const {
  Placements placements = placements_;
  placements[axis] = placement;
  DistributedTensor result(mesh_, shape_, placements, local_.options().device(at::kMeta));
  result.local_ = local_;
  if (placement.dim) result.local_ = Along(mesh_, axis, {Move::kSplit, result.cuts_[axis]}, local_);
  if (placement.reduction == Placement::kSum)
    result.local_ = Relabel(local_, local_.div(mesh_.axes()[axis].size));
  return result;
}

DistributedTensor DistributedTensor::Redistribute(const Placements& target) const {
  DistributedTensor layout(mesh_, shape_, target, local_.options().device(at::kMeta));
  if (local_.is_meta()) return layout;
  if (!mesh_.is_member()) return layout.Allocated();
  // An axis must be redistributed if its placement changes, or that of an axis which shards the
  // same dim before it.
  std::set<size_t> moving;
  for (size_t axis = 0; axis < target.size(); ++axis) {
    TORCH_CHECK(!placements_[axis].dim || !target[axis].reduction,
                "a sharded tensor cannot become partial");
    if (placements_[axis] != target[axis]) moving.insert(axis);
  }
  for (const Placements* side : {&placements_, &target}) {
    std::set<std::optional<int>> disturbed;
    for (const size_t axis : OrderOf(*side)) {
      const Placement& placement = (*side)[axis];
      // Reductions do not commute either, so all of them count as one dim.
      if (placement == Placement::Replicate()) continue;
      if (disturbed.contains(placement.dim)) moving.insert(axis);
      if (moving.contains(axis)) disturbed.insert(placement.dim);
    }
  }
  DistributedTensor result = *this;
  for (const size_t axis : OrderOf(placements_) | std::views::reverse) {
    if (moving.contains(axis)) result = result.Replicated(axis);
  }
  for (const size_t axis : OrderOf(target)) {
    if (moving.contains(axis)) result = result.Placed(axis, target[axis]);
  }
  return result;
}

at::Tensor DistributedTensor::LocalForOwnUse() const {
  at::Tensor local = local_;
  for (size_t axis = 0; axis < placements_.size(); ++axis) {
    if (!placements_[axis].dim) local = Along(mesh_, axis, {Move::kFanOut}, local);
  }
  return local;
}

}  // namespace lockstep
