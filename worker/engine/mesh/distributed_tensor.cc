#include "worker/engine/mesh/distributed_tensor.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

std::vector<ElementRange> ElementRange::Unstriped() const {
  if (!stripe) return {*this};
  std::vector<ElementRange> ranges;
  for (const Stripe::Span span : stripe->Spans(first, values.numel())) {
    ranges.push_back({span.in_tensor, values.narrow(0, span.in_slice - first, span.length)});
  }
  return ranges;
}

std::vector<size_t> OrderOf(const DistributedTensor::Placements& placements) {
  std::vector<size_t> order(placements.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t axis) { return placements[axis].is_last; });
  return order;
}

DistributedTensor::DistributedTensor(Mesh mesh, std::vector<int64_t> shape, Placements placements,
                                     at::Tensor local)
    : mesh_(std::move(mesh)),
      shape_(std::move(shape)),
      placements_(std::move(placements)),
      local_(std::move(local)) {
  const std::vector<int64_t> sizes = LocateBlock();
  TORCH_CHECK(local_.sizes() == sizes && local_.is_contiguous(), "the local block has the shape ",
              local_.sizes(), "; it must be contiguous, with the shape ", at::IntArrayRef(sizes));
}

DistributedTensor::DistributedTensor(Mesh mesh, std::vector<int64_t> shape, Placements placements,
                                     const at::TensorOptions& options)
    : mesh_(std::move(mesh)), shape_(std::move(shape)), placements_(std::move(placements)) {
  local_ = at::empty(LocateBlock(),
                     options.device().is_meta() ? options : options.device(mesh_.device()));
}

std::vector<int64_t> DistributedTensor::LocateBlock() {
  TORCH_CHECK(placements_.size() == mesh_.axes().size(),
              "a tensor needs one placement for each of ", mesh_.axes().size(), " mesh axes, not ",
              placements_.size());
  if (!mesh_.is_member()) return {0};
  std::vector<int64_t> sizes = shape_;
  offsets_.assign(shape_.size(), 0);
  cuts_.resize(placements_.size());
  for (const size_t axis : OrderOf(placements_)) {
    const std::optional<int> dim = placements_[axis].dim;
    if (!dim) continue;
    TORCH_CHECK(*dim >= 0 && *dim < std::ssize(shape_), "the tensor has no dim ", *dim);
    const std::vector<int64_t>& borders = placements_[axis].borders;
    const int64_t ranks = mesh_.axes()[axis].size;
    const int64_t length = sizes[*dim];
    TORCH_CHECK(borders.empty() || (std::ssize(borders) == ranks + 1 && borders.front() == 0 &&
                                    borders.back() >= length && std::ranges::is_sorted(borders)),
                "the borders must rise from 0 to the length, with a block for each rank");
    Cut& cut = cuts_[axis] = {.dim = *dim};
    for (int64_t i = 0; i <= ranks; ++i) {
      cut.borders.push_back(
          std::min(length, borders.empty() ? i * ((length + ranks - 1) / ranks) : borders[i]));
    }
    offsets_[*dim] += cut.borders[mesh_.coordinate(axis)];
    sizes[*dim] = cut.Length(mesh_.coordinate(axis));
  }
  return sizes;
}

void DistributedTensor::CopyBlockOf(const at::Tensor& whole) const {
  if (!mesh_.is_member()) return;
  at::Tensor block = whole.reshape(shape_);
  for (int64_t dim = 0; dim < block.dim(); ++dim)
    block = block.narrow(dim, offsets_[dim], local_.size(dim));
  local_.copy_(block);
}

int64_t DistributedTensor::ShardIndex() const {
  int64_t index = 0;
  for (int dim = 0; dim < std::ssize(shape_); ++dim) {
    for (const size_t axis : OrderOf(placements_)) {
      if (placements_[axis].dim == dim)
        index = index * mesh_.axes()[axis].size + mesh_.coordinate(axis);
    }
  }
  return index;
}

std::vector<ElementRange> DistributedTensor::Ranges() const {
  if (local_.numel() == 0) return {};
  // A range spans the innermost dim that is sharded, and all dims inside it.
  int64_t length = 1;
  for (int64_t dim = local_.dim() - 1; dim >= 0; --dim) {
    length *= local_.size(dim);
    if (local_.size(dim) != shape_[dim]) break;
  }
  const at::Tensor flat = local_.view(-1);
  std::vector<ElementRange> ranges;
  for (int64_t start = 0; start < flat.numel(); start += length) {
    int64_t first = 0;
    for (int64_t dim = local_.dim() - 1, rest = start, stride = 1; dim >= 0; --dim) {
      first += (offsets_[dim] + rest % local_.size(dim)) * stride;
      rest /= local_.size(dim);
      stride *= shape_[dim];
    }
    ranges.push_back({first, flat.narrow(0, start, length)});
  }
  return ranges;
}

std::vector<ElementRange> DistributedTensor::OwnRanges() const {
  if (!mesh_.is_member()) return {};
  int64_t replica = 0;
  int64_t replicas = 1;
  for (size_t axis = 0; axis < placements_.size(); ++axis) {
    if (placements_[axis].dim) continue;
    replica = replica * mesh_.axes()[axis].size + mesh_.coordinate(axis);
    replicas *= mesh_.axes()[axis].size;
  }
  std::vector<ElementRange> own;
  for (const ElementRange& range : Ranges()) {
    const int64_t blocks = (range.values.numel() + kBlock - 1) / kBlock;
    const int64_t begin = blocks * replica / replicas * kBlock;
    const int64_t end = blocks * (replica + 1) / replicas * kBlock;
    if (begin < end) own.push_back({range.first + begin, range.values.slice(0, begin, end)});
  }
  return own;
}

}  // namespace lockstep
