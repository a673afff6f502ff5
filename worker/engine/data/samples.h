#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/data/column.h"
#include "worker/engine/data/images.h"
#include "worker/engine/data/text_tokens.h"
#include "worker/engine/data/token_rows.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// One tensor for each input of a graph. It is undefined for an optional input that the data lacks.
using Batch = std::vector<at::Tensor>;

// A data set, as a table with a row for each sample and a column for each input of the model. Rows
// are read or generated on demand, so the table is never in memory.
class Samples {
 public:
  // Opens the tokens, text, prepared folder, mix or tensors that `source.spec` names, and checks
  // their names, shapes and dtypes against `wanted`, the model's inputs. The caller need not set
  // `source.ids`. InvalidArgument lists all that is wrong, and names the file and the job's field,
  // whose path starts with `field`.
  static absl::StatusOr<Samples> Open(const std::string& field, TextSource source,
                                      const std::vector<Input>& wanted, const Inputs& inputs,
                                      const TextWork& work);

  // Makes `count` random samples. Each input in `wanted` gets a column, whose rows have the
  // corresponding shape in `shapes`.
  static Samples Synthetic(int64_t count, uint64_t seed, const std::vector<Input>& wanted,
                           const std::vector<std::vector<int64_t>>& shapes);

  // Makes a sample of each image. Its crops go to the model's float inputs in order, and its class
  // to the integer input.
  static absl::StatusOr<Samples> OfImages(const v1::Data& spec,
                                          std::shared_ptr<const Images> images,
                                          const std::vector<Input>& wanted);

  // The images behind the samples, or null if the data is of another kind.
  const Images* images() const { return images_.get(); }
  int64_t size() const { return size_; }

  // Describes the prepared folder, or each source of the mix.
  const std::vector<v1::SourcePlan>& sources() const { return sources_; }
  // Whether the labels of a prepared folder have names. Other data gives nothing.
  std::optional<bool> has_label_names() const { return has_label_names_; }
  // Whether the data is known to have padding, or tokens that are no targets.
  bool has_gaps() const { return token_rows_ && token_rows_->has_gaps(); }

  // Returns the `count` samples from the position `first` of the endless sequence; see order.h.
  std::vector<int64_t> Pick(int64_t first, int64_t count, std::optional<uint64_t> seed) const;
  // Returns the `length` at which to read the samples of a batch, so that the padding ends with the
  // longest of them.
  absl::StatusOr<int64_t> LengthOf(std::span<const int64_t> batch) const {
    return token_rows_ ? token_rows_->LengthOf(batch) : 0;
  }
  // Checks the values of `tokens` and `tensors` at a bounded cost; see Column::Verify. The error
  // names a wrong value of each tensor that has one.
  absl::Status Verify(const FirstStep& step, std::vector<std::string>& warnings) const;

  // Reads the given rows into CPU tensors of the dtypes that the model takes. `position` is the
  // place of the first row in the endless sequence of samples (see order.h). An image's
  // augmentation is a function of its place and of `seed`. InvalidArgument names a value that the
  // model cannot take, or a damaged image. A pair of answers takes two rows of each tensor. A
  // `length` of 0 gives the shapes of Shapes. Thread-safe.
  absl::StatusOr<Batch> Read(std::span<const int64_t> rows, uint64_t seed, int64_t position,
                             int64_t length = 0) const;
  // Returns meta tensors with the shapes and dtypes of a batch of `rows` samples.
  Batch Shapes(int64_t rows) const;

 private:
  std::vector<std::string> ValueFaults(const FirstStep& step,
                                       std::vector<std::string>& warnings) const;
  absl::Status ReadImage(int64_t index, RandomKey key, int64_t row, const Batch& batch) const;

  std::string field_;  // The job's field that names the file, such as "data.tokens".
  int64_t size_ = 0;
  std::vector<std::string> warnings_;
  std::shared_ptr<const Images> images_;
  std::shared_ptr<const TokenRows> token_rows_;  // If set, there are no columns.
  std::vector<v1::SourcePlan> sources_;
  std::optional<bool> has_label_names_;
  std::vector<std::optional<Column>> columns_;
};

}  // namespace lockstep
