#include "worker/engine/observe/measure.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

// For each tensor, or for all together.
at::Tensor NormsOnDevice(const Mesh& mesh, std::span<const Share> tensors, bool is_joint) {
  std::vector<std::vector<at::Tensor>> squares(is_joint ? 1 : tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (const Run& run : tensors[index])
      squares[is_joint ? 0 : index].push_back(BlockSquares(run.values));
  }
  const at::Tensor words = at::zeros({std::ssize(squares), kSumWords},
                                     at::TensorOptions(at::kLong).device(mesh.device()));
  for (int64_t sum = 0; sum < words.size(0); ++sum) {
    if (!squares[sum].empty()) AddExactly(at::cat(squares[sum]), words[sum]);
  }
  if (!squares.empty()) mesh.world().AllReduce(words).Wait();
  return Roots(words);
}

}  // namespace

at::Tensor TotalNorm(const Mesh& mesh, std::span<const Share> tensors) {
  return NormsOnDevice(mesh, tensors, /*is_joint=*/true)[0];
}

std::vector<double> Norms(const Mesh& mesh, std::span<const Share> tensors) {
  const at::Tensor norms = mesh.world().ToHost(NormsOnDevice(mesh, tensors, /*is_joint=*/false));
  return {norms.const_data_ptr<double>(), norms.const_data_ptr<double>() + norms.numel()};
}

Measurements Measure(const Mesh& mesh, std::span<const Share> tensors) {
  const int64_t count = std::ssize(tensors);
  at::Tensor hashes = at::zeros({count}, at::TensorOptions(at::kLong).device(mesh.device()));
  for (int64_t index = 0; index < count; ++index) {
    const at::Tensor hash = hashes[index];
    for (const Run& run : tensors[index]) {
      for (const Run& part : run.Unstriped()) AddFingerprint(part.values, part.first, hash);
    }
  }
  const std::vector<double> norms = Norms(mesh, tensors);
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
    results.tensors.push_back({static_cast<uint64_t>(words[ranks + index]), norms[index]});
  return results;
}

at::Tensor Sketches(const Mesh& mesh, std::span<const Share> tensors) {
  const at::Tensor sums = at::zeros({std::ssize(tensors), kSketchSize}, at::kDouble);
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const std::span<double, kSketchSize> row(sums.data_ptr<double>() + index * kSketchSize,
                                             kSketchSize);
    for (Run run : tensors[index]) {
      run.values = run.values.cpu();
      for (const Run& part : run.Unstriped()) AddSketch(part.values, part.first, row);
    }
  }
  const at::Tensor there = sums.to(mesh.device());
  if (!tensors.empty()) mesh.world().AllReduce(there).Wait();
  return there.cpu();
}

}  // namespace lockstep
