#include "client/export/merger.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/formats/manifest.h"
#include "common/status.h"

namespace lockstep {
namespace {

// This many columns are summed side by side, which lets the compiler use vector instructions.
constexpr int64_t kMergeLanes = 16;

}  // namespace

absl::StatusOr<Merger> Merger::Create(CheckpointReader& reader, const Path& folder) {
  // The file is never committed, so it goes away with the merger.
  ASSIGN_OR_RETURN(AtomicFile scratch, AtomicFile::Create(folder / "adapter"));
  Merger merger(std::move(scratch));
  merger.scale_ = reader.checkpoint().adapter().scale();
  const auto tensors = TensorsByName(reader.checkpoint());
  WantedSpans wanted;
  int64_t end = 0;
  for (const v1::Checkpoint::Adapter::Layer& layer : reader.checkpoint().adapter().layers()) {
    merger.layers_[layer.weight()] = &layer;
    for (const std::string& name : {layer.a(), layer.b()}) {
      const v1::Checkpoint::Tensor* tensor = tensors.at(name);
      StoredTensor& matrix = merger.matrices_[name] = Describe(*tensor);
      matrix.offset = std::exchange(end, end + matrix.bytes());
      const auto keep = [&merger, &matrix](int64_t first, std::string_view bytes) {
        return merger.scratch_.WriteAt(matrix.offset + first * ElementBytes(matrix.dtype), bytes);
      };
      wanted.emplace(name, WantedSpan{{tensor, 0, matrix.elements()}, keep});
    }
  }
  RETURN_IF_ERROR(reader.Read(wanted));
  return merger;
}

template <typename Real>
absl::StatusOr<std::vector<Real>> Merger::ReadMatrix(const std::string& name,
                                                     bool transposes) const {
  const StoredTensor& matrix = matrices_.at(name);
  std::vector<Real> values(matrix.elements());
  ASSIGN_OR_RETURN(const File file, scratch_.OpenToRead());
  RETURN_IF_ERROR(file.ReadAt(matrix.offset, matrix.bytes(), values.data()));
  if (!transposes) return values;
  const int64_t rows = matrix.shape[0];
  const int64_t columns = matrix.shape[1];
  std::vector<Real> transposed(values.size());
  for (int64_t i = 0; i < rows * columns; ++i)
    transposed[i % columns * rows + i / columns] = values[i];
  return transposed;
}

template <typename Real>
absl::StatusOr<std::string> Merger::MergeAs(const v1::Checkpoint::Tensor& weight, int64_t first,
                                            std::string_view bytes) {
  const v1::Checkpoint::Adapter::Layer& layer = *layers_.at(weight.name());
  if (current_ != weight.name()) {
    const bool turns = layer.is_transposed();
    Factors<Real> read;
    ASSIGN_OR_RETURN(read.left, ReadMatrix<Real>(turns ? layer.a() : layer.b(), turns));
    ASSIGN_OR_RETURN(read.right, ReadMatrix<Real>(turns ? layer.b() : layer.a(), turns));
    // The lanes past the end of the last row read this padding, and their sums are dropped.
    read.right.resize(read.right.size() + kMergeLanes);
    factors_ = std::move(read);
    current_ = weight.name();
  }
  const auto& [left, right] = std::get<Factors<Real>>(factors_);
  const int64_t rank = matrices_.at(layer.a()).shape[0];
  const int64_t columns = weight.shape(1);
  const auto scale = static_cast<Real>(scale_);
  std::vector<Real> values(bytes.size() / sizeof(Real));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  for (int64_t done = 0; done < std::ssize(values);) {
    const int64_t row = (first + done) / columns;
    const int64_t column = (first + done) % columns;
    std::array<Real, kMergeLanes> sums = {};
    for (int64_t k = 0; k < rank; ++k) {
      const Real factor = left[row * rank + k];
      const Real* const others = &right[k * columns + column];
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < kMergeLanes; ++lane) sums[lane] += factor * others[lane];
    }
    const int64_t count = std::min({kMergeLanes, columns - column, std::ssize(values) - done});
    for (int64_t lane = 0; lane < count; ++lane) values[done++] += scale * sums[lane];
  }
  return std::string(reinterpret_cast<const char*>(values.data()), bytes.size());
}

absl::StatusOr<std::string> Merger::Merge(const v1::Checkpoint::Tensor& weight, int64_t first,
                                          std::string_view bytes) {
  return weight.dtype() == "F64" ? MergeAs<double>(weight, first, bytes)
                                 : MergeAs<float>(weight, first, bytes);
}

}  // namespace lockstep
