// Reads a folder of `data.prepared`. Its samples stay in their files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/data/text_tokens.h"

namespace lockstep {

class Prepared {
 public:
  // Opens the input folder `path`.
  //   InvalidArgument: it is damaged, or of a later release.
  static absl::StatusOr<Prepared> Open(const std::string& path, const Inputs& inputs);

  bool has_labels() const { return labels_.stored.elements() > 0; }

  bool has_label_names() const { return !label_names_.empty(); }

  // The tokens of all samples, end to end.
  const Array& tokens() const { return tokens_; }

  // For samples with labels, returns `input_ids`, `attention_mask` and `labels`, with a row for
  // each sample. The rows are padded on the right, and the labels are numbered as the model's.
  //   InvalidArgument: the model lacks a label, or a sample is too long and may not be shortened.
  absl::StatusOr<std::map<std::string, Array>> PaddedRows(const TextSource& source) const;

  // Returns a warning if the model's folder has another tokenizer.json than the one that made the
  // tokens, and else "".
  absl::StatusOr<std::string> CompareTokenizer(const TextSource& source,
                                               const Inputs& inputs) const;

 private:
  absl::Status CheckLengths(int64_t length) const;
  absl::StatusOr<std::vector<int64_t>> LabelNumbers(const std::vector<std::string>& wanted) const;

  std::string path_;
  Array tokens_;
  Array ends_;
  Array labels_;
  // These are fields of prepared.json.
  std::vector<std::string> label_names_;
  std::string tokenizer_digest_;
  int64_t longest_ = 0;
  int64_t pad_token_ = 0;
  int64_t special_before_ = 0;
  int64_t special_after_ = 0;
  bool truncates_left_ = false;
};

}  // namespace lockstep
