// Reads a folder of `data.prepared`. Its samples stay in their files.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "lockstep/v1/plan.pb.h"
#include "worker/engine/data/text_tokens.h"

namespace lockstep {

// The tokens [begin, end) of one sample.
struct TokenRange {
  int64_t size() const { return end - begin; }

  int64_t begin = 0;
  int64_t end = 0;
};

class Prepared {
 public:
  // Opens the input folder `path`.
  //   InvalidArgument: it is damaged, or of a later release.
  static absl::StatusOr<Prepared> Open(const std::string& path, const Inputs& inputs);

  bool has_labels() const { return labels_.stored.elements() > 0; }

  bool has_label_names() const { return !label_names_.empty(); }

  bool has_pairs() const { return has_pairs_; }
  // Each answer of a pair counts.
  int64_t samples() const { return ends_.stored.elements(); }
  // The tokens of all samples, end to end.
  const Array& tokens() const { return tokens_; }
  // Says for each token whether it is a target. Plain text, in which all are, has no such array.
  const std::optional<Array>& targets() const { return targets_; }
  // Describes the folder, with a row for each sample.
  const v1::SourcePlan& plan() const { return plan_; }

  absl::StatusOr<TokenRange> RangeOf(int64_t sample) const;
  // Passes the lengths of all samples to `visit`, `window` at a time, with the first one's number.
  absl::Status VisitLengths(
      int64_t window,
      const std::function<absl::Status(int64_t first, std::span<int64_t> lengths)>& visit) const;
  // Returns InvalidArgument, which counts them, if any samples have more than `length` tokens.
  absl::Status CheckLengths(int64_t length) const;

  // For samples with labels, returns `input_ids`, `attention_mask` and `labels`, with a row for
  // each sample. The rows are padded on the right, and the labels are numbered as the model's.
  //   InvalidArgument: the model lacks a label, or a sample is too long and may not be shortened.
  absl::StatusOr<std::map<std::string, Array>> PaddedRows(const TextSource& source) const;

  // Adds a warning if the job has another tokenizer.json than the one that made the tokens. Ranks
  // that train skip this.
  absl::Status CompareTokenizer(const TextSource& source, const Inputs& inputs,
                                const TextWork& work, std::vector<std::string>& warnings) const;

 private:
  absl::StatusOr<std::vector<int64_t>> LabelNumbers(const std::vector<std::string>& wanted) const;

  std::string path_;
  Array tokens_;
  Array ends_;
  Array labels_;
  std::optional<Array> targets_;
  v1::SourcePlan plan_;
  // These are fields of prepared.json.
  std::vector<std::string> label_names_;
  std::string tokenizer_digest_;
  int64_t longest_ = 0;
  int64_t pad_token_ = 0;
  int64_t special_before_ = 0;
  int64_t special_after_ = 0;
  bool truncates_left_ = false;
  bool has_pairs_ = false;
};

}  // namespace lockstep
