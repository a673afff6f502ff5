#include "worker/engine/observe/measure.h"

#include <ATen/ops/zeros.h>

#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

// Each tensor's results go to a row of their own or, if `is_joint`, all go to row 0.
std::vector<Portion> PortionsOf(std::span<const Share> tensors, bool is_joint = false) {
  std::vector<Portion> portions;
  for (int32_t index = 0; index < std::ssize(tensors); ++index) {
    for (const ElementRange& range : tensors[index])
      portions.push_back({range.values, range.first, range.stripe, is_joint ? 0 : index});
  }
  return portions;
}

at::Tensor Zeros(const Mesh& mesh, at::IntArrayRef shape) {
  return at::zeros(shape, at::TensorOptions(at::kLong).device(mesh.device()));
}

// If `fingerprints` is defined, the same pass over memory adds this rank's terms to it.
at::Tensor NormsOnDevice(const Mesh& mesh, std::span<const Share> tensors, bool is_joint,
                         const at::Tensor& fingerprints = {}) {
  const at::Tensor words = Zeros(mesh, {is_joint ? 1 : std::ssize(tensors), kSumWords});
  AddMeasures(PortionsOf(tensors, is_joint), fingerprints, words);
  if (words.numel() > 0) mesh.world().AllReduce(words).Wait();
  return Roots(words);
}

}  // namespace

at::Tensor TotalNorm(const Mesh& mesh, std::span<const Share> tensors) {
  return NormsOnDevice(mesh, tensors, /*is_joint=*/true)[0];
}

std::vector<double> Norms(const Mesh& mesh, std::span<const Share> tensors) {
  const at::Tensor norms = Communicator::ToHost(NormsOnDevice(mesh, tensors, /*is_joint=*/false));
  return {norms.const_data_ptr<double>(), norms.const_data_ptr<double>() + norms.numel()};
}

Measurements Measure(const Mesh& mesh, std::span<const Share> tensors) {
  const int64_t count = std::ssize(tensors);
  at::Tensor hashes = Zeros(mesh, {count});
  const at::Tensor norms =
      Communicator::ToHost(NormsOnDevice(mesh, tensors, /*is_joint=*/false, hashes));
  hashes = hashes.cpu();
  const std::span own(hashes.const_data_ptr<int64_t>(), count);
  const int ranks = mesh.world().size();
  std::vector<int64_t> words(ranks);
  uint64_t share = 0;
  for (const int64_t hash : own) share += static_cast<uint64_t>(hash);
  words[mesh.rank()] = static_cast<int64_t>(share);
  words.insert(words.end(), own.begin(), own.end());
  mesh.world().SumIntegers(words);

  Measurements results = {{}, {words.begin(), words.begin() + ranks}};
  for (int64_t index = 0; index < count; ++index)
    results.tensors.push_back(
        {static_cast<uint64_t>(words[ranks + index]), norms.const_data_ptr<double>()[index]});
  return results;
}

at::Tensor Sketches(const Mesh& mesh, std::span<const Share> tensors) {
  const at::Tensor sums = at::zeros({std::ssize(tensors), kSketchSize}, at::kDouble);
  AddSketches(PortionsOf(tensors), sums);
  const at::Tensor there = sums.to(mesh.device());
  if (!tensors.empty()) mesh.world().AllReduce(there).Wait();
  return there.cpu();
}

}  // namespace lockstep
