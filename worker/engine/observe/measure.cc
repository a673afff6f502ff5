#include "worker/engine/observe/measure.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/observe/exact_sum.h"

namespace lockstep {
namespace {

ExactSum SumAt(std::vector<int64_t>& words, size_t index) {
  return ExactSum(std::span(words).subspan(index * ExactSum::kWords).first<ExactSum::kWords>());
}

// Adds the squares of each tensor to `sum_of(its index)`, with one copy from the device.
template <typename SumOf>
void AddSquares(std::span<const Share> tensors, SumOf sum_of) {
  std::vector<at::Tensor> parts;
  std::vector<size_t> owners;
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (const Run& run : tensors[index]) {
      parts.push_back(BlockSquares(run.values));
      owners.push_back(index);
    }
  }
  if (parts.empty()) return;
  const at::Tensor all = at::cat(parts).cpu();
  const double* next = all.const_data_ptr<double>();
  for (size_t part = 0; part < parts.size(); ++part) {
    ExactSum sum = sum_of(owners[part]);
    for (int64_t block = parts[part].numel(); block > 0; --block) sum.Add(*next++);
  }
}

}  // namespace

double TotalNorm(const Mesh& mesh, std::span<const Share> tensors) {
  std::vector<int64_t> words(ExactSum::kWords);
  AddSquares(tensors, [&](size_t) { return SumAt(words, 0); });
  mesh.world().SumIntegers(words);
  return std::sqrt(SumAt(words, 0).Value());
}

std::vector<double> Norms(const Mesh& mesh, std::span<const Share> tensors) {
  std::vector<int64_t> words(tensors.size() * ExactSum::kWords);
  AddSquares(tensors, [&](size_t index) { return SumAt(words, index); });
  mesh.world().SumIntegers(words);
  std::vector<double> norms;
  for (size_t index = 0; index < tensors.size(); ++index)
    norms.push_back(std::sqrt(SumAt(words, index).Value()));
  return norms;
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
  std::vector<int64_t> words(count * ExactSum::kWords);
  AddSquares(tensors, [&](size_t index) { return SumAt(words, index); });
  hashes = hashes.cpu();
  const std::span own(hashes.const_data_ptr<int64_t>(), count);
  const int ranks = mesh.world().size();
  words.resize(words.size() + ranks);
  uint64_t share = 0;
  for (const int64_t hash : own) share += static_cast<uint64_t>(hash);
  words.end()[mesh.rank() - ranks] = static_cast<int64_t>(share);
  words.insert(words.end(), own.begin(), own.end());
  mesh.world().SumIntegers(words);

  Measurements results = {{}, {words.end() - count - ranks, words.end() - count}};
  for (int64_t index = 0; index < count; ++index) {
    results.tensors.push_back({static_cast<uint64_t>(words.end()[index - count]),
                               std::sqrt(SumAt(words, index).Value())});
  }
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
