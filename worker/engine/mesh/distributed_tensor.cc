#include "worker/engine/mesh/distributed_tensor.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

DistributedTensor::DistributedTensor(const Mesh& mesh, std::vector<int64_t> shape,
                                     std::vector<Placement> placements, at::Tensor local)
    : mesh_(&mesh),
      shape_(std::move(shape)),
      placements_(std::move(placements)),
      local_(std::move(local)) {
  const std::vector<int64_t> sizes = LocateBlock();
  TORCH_CHECK(local_.sizes() == sizes && local_.is_contiguous(), "the local block has the shape ",
              local_.sizes(), "; it must be contiguous, with the shape ", at::IntArrayRef(sizes));
}

DistributedTensor::DistributedTensor(const Mesh& mesh, std::vector<int64_t> shape,
                                     std::vector<Placement> placements, at::ScalarType dtype)
    : mesh_(&mesh), shape_(std::move(shape)), placements_(std::move(placements)) {
  local_ = at::empty(LocateBlock(), at::TensorOptions(dtype).device(mesh.device()));
}

std::vector<int64_t> DistributedTensor::LocateBlock() {
  TORCH_CHECK(placements_.size() == mesh_->axes().size(),
              "a tensor needs one placement for each of ", mesh_->axes().size(), " mesh axes, not ",
              placements_.size());
  std::vector<int64_t> sizes = shape_;
  offsets_.assign(shape_.size(), 0);
  for (size_t axis = 0; axis < placements_.size(); ++axis) {
    const auto& [dim, borders] = placements_[axis];
    if (!dim) continue;
    TORCH_CHECK(*dim >= 0 && *dim < std::ssize(shape_), "the tensor has no dim ", *dim);
    const int64_t ranks = mesh_->axes()[axis].size;
    const int64_t length = sizes[*dim];
    TORCH_CHECK(borders.empty() || (std::ssize(borders) == ranks + 1 && borders.front() == 0 &&
                                    borders.back() >= length && std::ranges::is_sorted(borders)),
                "the borders must rise from 0 to the length, with a block for each rank");
    const auto border = [&](int i) {
      return std::min(length, borders.empty() ? i * ((length + ranks - 1) / ranks) : borders[i]);
    };
    const int coordinate = mesh_->coordinate(axis);
    offsets_[*dim] += border(coordinate);
    sizes[*dim] = border(coordinate + 1) - border(coordinate);
  }
  return sizes;
}

std::vector<Run> DistributedTensor::Runs() const {
  if (local_.numel() == 0) return {};
  // A run spans the innermost dim that is cut, and all dims inside it.
  int64_t length = 1;
  for (int64_t dim = local_.dim() - 1; dim >= 0; --dim) {
    length *= local_.size(dim);
    if (local_.size(dim) != shape_[dim]) break;
  }
  const at::Tensor flat = local_.view(-1);
  std::vector<Run> runs;
  for (int64_t start = 0; start < flat.numel(); start += length) {
    int64_t first = 0;
    for (int64_t dim = local_.dim() - 1, rest = start, stride = 1; dim >= 0; --dim) {
      first += (offsets_[dim] + rest % local_.size(dim)) * stride;
      rest /= local_.size(dim);
      stride *= shape_[dim];
    }
    runs.push_back({first, flat.narrow(0, start, length)});
  }
  return runs;
}

std::vector<Run> DistributedTensor::OwnRuns() const {
  int64_t replica = 0;
  int64_t replicas = 1;
  for (size_t axis = 0; axis < placements_.size(); ++axis) {
    if (placements_[axis].dim) continue;
    replica = replica * mesh_->axes()[axis].size + mesh_->coordinate(axis);
    replicas *= mesh_->axes()[axis].size;
  }
  std::vector<Run> own;
  for (const Run& run : Runs()) {
    const int64_t blocks = (run.values.numel() + kBlock - 1) / kBlock;
    const int64_t begin = blocks * replica / replicas * kBlock;
    const int64_t end = blocks * (replica + 1) / replicas * kBlock;
    if (begin < end) own.push_back({run.first + begin, run.values.slice(0, begin, end)});
  }
  return own;
}

}  // namespace lockstep
