#include "worker/engine/data/token_source.h"

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "worker/engine/data/column.h"
#include "worker/engine/data/fit.h"

namespace lockstep {

absl::StatusOr<TokenSource> TokenSource::OfFolder(Prepared folder, const TextSource& text) {
  TokenSource source;
  source.tokens_ = folder.tokens();
  source.length_ = text.spec.sequence_length();
  source.ids_ = text.ids;
  source.plan_ = folder.plan();
  const std::string& name = source.name();
  if (folder.has_labels()) return BadInput(name, " has labels, which a mix cannot have");
  if (!text.labels.empty()) return BadInput(name, " has no labels, which a classifier needs");
  if (folder.has_pairs() && !text.wants_pairs)
    return BadInput(name, " has pairs of answers; give `loss: {dpo: {}}`");
  if (!folder.has_pairs() && text.wants_pairs)
    return BadInput("loss.dpo needs the columns `chosen` and `rejected`, and ", name,
                    " lacks them");
  const bool joins = !folder.targets() && !text.spec.packing();
  if (!joins && !text.spec.truncate()) RETURN_IF_ERROR(folder.CheckLengths(source.length_));
  source.folder_ = std::move(folder);
  RETURN_IF_ERROR(joins ? source.Join() : source.FillRows(text.spec.packing()));
  return source;
}

absl::StatusOr<TokenSource> TokenSource::OfTokens(Array tokens, const TextSource& text) {
  TokenSource source;
  source.plan_.set_path(tokens.input.name);
  source.tokens_ = std::move(tokens);
  source.length_ = text.spec.sequence_length();
  source.ids_ = text.ids;
  if (text.wants_pairs) return BadInput("loss.dpo needs pairs, and ", source.name(), " has none");
  RETURN_IF_ERROR(source.Join());
  source.plan_.set_samples(source.plan_.rows());
  return source;
}

absl::Status TokenSource::Join() {
  const int64_t tokens = tokens_.stored.elements();
  if (tokens < length_) {
    return BadInput(name(), " has ", tokens, " tokens, fewer than one sample of sequence_length ",
                    length_);
  }
  is_joined_ = true;
  plan_.set_rows(tokens / length_);
  plan_.set_tokens(plan_.rows() * length_);
  return absl::OkStatus();
}

absl::Status TokenSource::FillRows(bool packs) {
  // Of the shortened samples, this many are searched for a target.
  constexpr int64_t kMostSearched = 4096;
  const Prepared& folder = folder_.value();
  if (packs && folder.samples() > Packing::kMaxSamples) {
    return BadInput(name(), " has ", folder.samples(), " samples, and packing takes at most ",
                    Packing::kMaxSamples,
                    "; divide it into the sources of a mix, or remove packing");
  }
  if (packs) packing_.emplace();
  int64_t tokens = 0;
  int64_t shortened = 0;
  int64_t without_target = 0;
  RETURN_IF_ERROR(folder.VisitLengths(
      Packing::kWindowSamples, [&](int64_t first, std::span<int64_t> lengths) -> absl::Status {
        for (int64_t i = 0; i < std::ssize(lengths); ++i) {
          if (lengths[i] > length_ && ++shortened <= kMostSearched && folder.targets()) {
            ASSIGN_OR_RETURN(const TokenRange range, folder.RangeOf(first + i));
            ASSIGN_OR_RETURN(const at::Tensor marks,
                             folder.targets()->Read(range.begin + 1, length_ - 1));
            without_target += marks.any().item<bool>() ? 0 : 1;
          }
          tokens += lengths[i] = std::min(lengths[i], length_);
        }
        if (packing_) packing_->AddWindow(lengths, length_);
        return absl::OkStatus();
      }));

  if (packing_) plan_.set_rows(packing_->rows());
  const int64_t room = (packing_ ? packing_->rows() : folder.samples()) * length_;
  plan_.set_tokens(tokens);
  plan_.set_padding(static_cast<double>(room - tokens) / static_cast<double>(room));
  if (without_target == folder.samples())
    return BadInput(name(), " has no target in the first ", length_,
                    " tokens of any sample; raise sequence_length");
  if (without_target > 0) {
    warnings_.push_back(
        absl::StrCat(name(), ": truncate shortens ", Counted(shortened, "sample"), ", and leaves ",
                     shortened > kMostSearched ? "at least " : "", without_target,
                     " of them with no target; raise sequence_length to train on those"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TokenRange>> TokenSource::DocumentsOf(int64_t row) const {
  if (is_joined_) return std::vector{TokenRange{row * length_, (row + 1) * length_}};
  std::vector<int64_t> samples = {row};
  if (packing_) samples.assign(packing_->SamplesOf(row).begin(), packing_->SamplesOf(row).end());
  std::vector<TokenRange> documents;
  for (const int64_t sample : samples) {
    ASSIGN_OR_RETURN(const TokenRange range, folder_.value().RangeOf(sample));
    documents.push_back({range.begin, std::min(range.end, range.begin + length_)});
  }
  return documents;
}

absl::StatusOr<at::Tensor> TokenSource::ReadIds(TokenRange range) const {
  ASSIGN_OR_RETURN(const at::Tensor ids, tokens_.Read(range.begin, range.size()));
  if (ids.is_floating_point())
    return BadInput(name(), " holds floats; save the tokens as integers");
  if (const auto misfit = FindMisfit(ids, {.name = "", .shape = {}, .elements = ids_})) {
    return BadInput(name(), " has the token ", misfit->value, ", but the model takes ", ids_.least,
                    " to ", ids_.most, "; use the model's own tokenizer");
  }
  return ids;
}

absl::StatusOr<std::pair<at::Tensor, at::Tensor>> TokenSource::Read(TokenRange document) const {
  ASSIGN_OR_RETURN(const at::Tensor stored, ReadIds(document));
  const at::Tensor ids = stored.to(at::kLong);
  const at::Tensor labels = ids.clone();
  if (has_targets()) {
    ASSIGN_OR_RETURN(const at::Tensor marks,
                     folder_.value().targets().value().Read(document.begin, document.size()));
    labels.masked_fill_(marks.eq(0), kIgnoredLabel);
  }
  // The token before a document belongs to another, and must not predict the first one.
  if (!is_joined_) labels[0].fill_(kIgnoredLabel);
  return std::pair(ids, labels);
}

absl::Status TokenSource::Verify() const {
  constexpr int64_t kTokensPerRead = 1 << 16;
  const int64_t end = std::min(tokens_.stored.elements(), Column::kVerifiedElements);
  for (int64_t first = 0; first < end; first += kTokensPerRead)
    RETURN_IF_ERROR(ReadIds({first, std::min(first + kTokensPerRead, end)}).status());
  return absl::OkStatus();
}

}  // namespace lockstep
