// The samples of a language model that come from a prepared folder with no labels, or from a mix.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/data/order.h"
#include "worker/engine/data/token_source.h"

namespace lockstep {

// A sample is one row of tokens, or two rows for a pair of answers. The samples are numbered
// through all sources.
class TokenRows {
 public:
  // Opens the sources of `text.spec` for a model that takes `wanted`. It adds to `warnings`.
  //   InvalidArgument: a source is damaged, or does not fit the job or the model.
  static absl::StatusOr<std::shared_ptr<const TokenRows>> Open(TextSource text,
                                                               const std::vector<Input>& wanted,
                                                               const Inputs& inputs,
                                                               const TextWork& work,
                                                               std::vector<std::string>& warnings);

  int64_t size() const { return starts_.back(); }
  const std::vector<v1::SourcePlan>& plans() const { return plans_; }
  // Whether the samples may have padding, or tokens that are no targets.
  bool has_gaps() const;

  // Returns the sample at a position of the endless sequence.
  int64_t At(int64_t position, std::optional<uint64_t> seed) const {
    return mixture_.value().At(position, seed);
  }

  // Returns the length to which a batch of these samples is padded: enough for its longest row.
  absl::StatusOr<int64_t> LengthOf(std::span<const int64_t> samples) const;

  // Both return one tensor for each of the model's inputs, undefined for one that it can do
  // without. Shapes gives meta tensors. A `length` of 0 stands for `sequence_length`.
  std::vector<at::Tensor> Shapes(int64_t samples) const;
  absl::StatusOr<std::vector<at::Tensor>> Read(std::span<const int64_t> samples,
                                               int64_t length) const;

  // Looks for an id that the model does not have, at a bounded cost.
  absl::Status Verify() const;

 private:
  struct Row {
    const TokenSource* source = nullptr;
    std::vector<TokenRange> documents;
  };

  absl::Status MatchInputs(const TextSource& text, const std::vector<Input>& wanted);
  absl::StatusOr<std::vector<Row>> RowsOf(std::span<const int64_t> samples) const;

  std::vector<TokenSource> sources_;
  std::vector<v1::SourcePlan> plans_;
  // The first sample of each source, and then the number of samples.
  std::vector<int64_t> starts_ = {0};
  std::optional<Mixture> mixture_;
  int64_t rows_per_sample_ = 1;
  // The bounds of a batch's length.
  Bounds lengths_;
  // The model's inputs, with nothing in place of those that are left out.
  std::vector<std::optional<Input>> inputs_;
};

}  // namespace lockstep
