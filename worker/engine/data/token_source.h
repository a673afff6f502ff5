// One source of a language model's rows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/data/packing.h"
#include "worker/engine/data/prepared.h"

namespace lockstep {

// The tokens of a prepared folder with no labels, or of a file of tokens, divided into rows. A row
// holds one or more documents, and at most `sequence_length` tokens. Each answer of a pair has a
// row.
class TokenSource {
 public:
  // InvalidArgument: the source is damaged, or does not fit `text.spec` or the loss.
  static absl::StatusOr<TokenSource> OfFolder(Prepared folder, const TextSource& text);
  static absl::StatusOr<TokenSource> OfTokens(Array tokens, const TextSource& text);

  // Its `rows` counts a pair once, and its `share` is not set.
  const v1::SourcePlan& plan() const { return plan_; }
  const std::string& name() const { return plan_.path(); }
  // Whether some tokens are no targets.
  bool has_targets() const { return folder_ && folder_->targets(); }
  // Whether the rows are cut from all tokens end to end, and so are full.
  bool is_joined() const { return is_joined_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  absl::StatusOr<std::vector<TokenRange>> DocumentsOf(int64_t row) const;

  // Returns a document's ids and its labels, as int64. InvalidArgument names an id that the model
  // does not have.
  absl::StatusOr<std::pair<at::Tensor, at::Tensor>> Read(TokenRange document) const;

  // Looks for such an id among the first tokens, at a bounded cost.
  absl::Status Verify() const;

 private:
  absl::Status Join();
  absl::Status FillRows(bool packs);
  absl::StatusOr<at::Tensor> ReadIds(TokenRange range) const;

  Array tokens_;
  std::optional<Prepared> folder_;
  std::optional<Packing> packing_;
  bool is_joined_ = false;
  int64_t length_ = 0;
  Bounds ids_;
  v1::SourcePlan plan_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep
