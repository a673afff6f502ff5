#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/data/images.h"
#include "worker/engine/data/text_tokens.h"
#include "worker/engine/files/array.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// A tensor for each input of a graph; undefined for an optional one that the data lacks.
using Batch = std::vector<at::Tensor>;

// A table with a row a sample, which stays in its file.
class Samples {
 public:
  // Checks the whole file against what the model takes. InvalidArgument names the field, which
  // starts with `field`, and the file. `source.ids` is filled in here.
  static absl::StatusOr<Samples> Open(const std::string& field, TextSource source,
                                      const std::vector<Input>& wanted, const Inputs& inputs,
                                      const TextWork& work);

  // `count` samples that are drawn, a column for each of `wanted`, with the row shapes given.
  static Samples Synthetic(int64_t count, uint64_t seed, const std::vector<Input>& wanted,
                           const std::vector<std::vector<int64_t>>& shapes);

  // The crops go to the model's float inputs in order, and the class to its integer input.
  static absl::StatusOr<Samples> OfImages(const v1::Data& spec,
                                          std::shared_ptr<const Images> images,
                                          const std::vector<Input>& wanted);

  // Null for other data.
  const Images* images() const { return images_.get(); }
  int64_t size() const { return size_; }

  // On the CPU, with the dtypes that the model takes. Images are augmented by `seed` and by their
  // places in the endless sequence of samples, which begin at `position`. Thread-safe.
  absl::StatusOr<Batch> Read(std::span<const int64_t> rows, uint64_t seed, int64_t position) const;
  // A batch of meta tensors.
  Batch Shapes(int64_t rows) const;

 private:
  struct Column {
    Array array;  // With the rows as its first dim.
    at::ScalarType dtype;
    // In place of the array's file.
    std::optional<std::pair<RandomKey, Distribution>> drawn = {};
  };

  absl::Status ReadImage(int64_t index, RandomKey key, int64_t row, const Batch& batch) const;

  int64_t size_ = 0;
  std::shared_ptr<const Images> images_;
  std::vector<std::optional<Column>> columns_;
};

}  // namespace lockstep
