#include "worker/engine/data/token_rows.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "common/errors.h"
#include "common/status.h"
#include "worker/engine/data/fit.h"
#include "worker/engine/data/table.h"
#include "worker/engine/files/npy.h"

namespace lockstep {
namespace {

absl::StatusOr<TokenSource> OpenSource(const v1::Data::Source& spec, const TextSource& text,
                                       const Inputs& inputs, const TextWork& work,
                                       std::vector<std::string>& warnings) {
  if (spec.has_tokens()) {
    ASSIGN_OR_RETURN(Array tokens, OpenNpy(inputs, spec.tokens()));
    return TokenSource::OfTokens(std::move(tokens), text);
  }
  ASSIGN_OR_RETURN(Prepared folder, Prepared::Open(spec.prepared(), inputs));
  RETURN_IF_ERROR(folder.CompareTokenizer(text, inputs, work, warnings));
  return TokenSource::OfFolder(std::move(folder), text);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const TokenRows>> TokenRows::Open(
    TextSource text, const std::vector<Input>& wanted, const Inputs& inputs, const TextWork& work,
    std::vector<std::string>& warnings) {
  ASSIGN_OR_RETURN(text.ids, AcceptedTokens(wanted));
  std::vector<v1::Data::Source> specs(text.spec.mix().begin(), text.spec.mix().end());
  if (specs.empty()) {
    specs.emplace_back().set_prepared(text.spec.prepared());
    specs[0].set_weight(1);
  }
  const auto rows = std::make_shared<TokenRows>();
  std::vector<int64_t> sizes;
  std::vector<double> weights;
  Errors errors;
  for (const v1::Data::Source& spec : specs) {
    absl::StatusOr<TokenSource> source = OpenSource(spec, text, inputs, work, warnings);
    if (!errors.Check(source.status())) continue;
    std::ranges::copy(source->warnings(), std::back_inserter(warnings));
    sizes.push_back(rows->plans_.emplace_back(source->plan()).rows());
    weights.push_back(spec.weight());
    rows->starts_.push_back(rows->size() + sizes.back());
    rows->sources_.push_back(*std::move(source));
  }
  RETURN_IF_ERROR(errors.status());
  if (text.spec.truncate() && !rows->has_gaps())
    return BadInput("truncate has no effect, as texts with no label are joined; remove it");

  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (size_t i = 0; i < weights.size(); ++i) rows->plans_[i].set_share(weights[i] / total);
  rows->mixture_.emplace(std::move(sizes), weights);
  rows->rows_per_sample_ = text.wants_pairs ? 2 : 1;
  RETURN_IF_ERROR(rows->MatchInputs(text, wanted));
  return rows;
}

absl::Status TokenRows::MatchInputs(const TextSource& text, const std::vector<Input>& wanted) {
  const auto takes = [&](std::string_view name) {
    return std::ranges::count(wanted, name, &Input::name) > 0;
  };
  if (text.spec.packing() && !(text.separates_documents && takes("position_ids"))) {
    return BadInput(
        "packing: the model is not known to keep the documents of a row apart; remove packing, ",
        "or start a new job from model.hugging_face, as a model.graph that was made without ",
        "packing cannot pack");
  }
  if (has_gaps() && !takes("labels"))
    return BadInput("only some tokens are targets, but the model takes no `labels` that say which");

  const int64_t length = text.spec.sequence_length();
  lengths_ = {text.takes_any_length ? 2 : length, length};
  Errors errors;
  for (const Input& input : wanted) {
    const bool is_known = input.name == "input_ids" || input.name == "labels" ||
                          input.name == "attention_mask" || input.name == "position_ids";
    // Padding follows the tokens that count, so a causal model needs no mask.
    const bool is_needed = !input.is_optional || input.is_ones_if_absent ||
                           (input.name == "position_ids" && text.spec.packing());
    inputs_.push_back(is_needed ? std::optional(input) : std::nullopt);
    if (!is_needed) continue;
    if (!is_known) {
      errors.Add("the model takes ", input.name, ", which only data.tensors can give");
      continue;
    }
    for (const std::string& fault : LayoutFaults({"I64", {size(), length}}, input))
      errors.Add("as ", input.name, ": ", fault);
    if (input.shape.size() == 2) lengths_.least = std::max(lengths_.least, input.shape[1].least);
  }
  return errors.status();
}

bool TokenRows::has_gaps() const { return !std::ranges::all_of(sources_, &TokenSource::is_joined); }

absl::StatusOr<std::vector<TokenRows::Row>> TokenRows::RowsOf(
    std::span<const int64_t> samples) const {
  std::vector<Row> rows;
  for (const int64_t sample : samples) {
    const auto source = std::ranges::upper_bound(starts_, sample) - starts_.begin() - 1;
    for (int64_t i = 0; i < rows_per_sample_; ++i) {
      Row& row = rows.emplace_back(Row{&sources_[source], {}});
      ASSIGN_OR_RETURN(row.documents,
                       row.source->DocumentsOf((sample - starts_[source]) * rows_per_sample_ + i));
    }
  }
  return rows;
}

absl::StatusOr<int64_t> TokenRows::LengthOf(std::span<const int64_t> samples) const {
  // Kernels on a GPU are faster on lengths that this divides.
  constexpr int64_t kMultiple = 8;
  int64_t longest = lengths_.least;
  for (size_t i = 0; i < samples.size() && longest < lengths_.most; ++i) {
    ASSIGN_OR_RETURN(const std::vector<Row> rows, RowsOf(samples.subspan(i, 1)));
    for (const Row& row : rows) {
      int64_t tokens = 0;
      for (const TokenRange& document : row.documents) tokens += document.size();
      longest = std::max(longest, (tokens + kMultiple - 1) / kMultiple * kMultiple);
    }
  }
  return std::min(longest, lengths_.most);
}

std::vector<at::Tensor> TokenRows::Shapes(int64_t samples) const {
  std::vector<at::Tensor> shapes;
  for (const std::optional<Input>& input : inputs_) {
    shapes.push_back(input ? at::empty({samples * rows_per_sample_, lengths_.most},
                                       at::TensorOptions(input->dtype).device(at::kMeta))
                           : at::Tensor());
  }
  return shapes;
}

absl::StatusOr<std::vector<at::Tensor>> TokenRows::Read(std::span<const int64_t> samples,
                                                        int64_t length) const {
  ASSIGN_OR_RETURN(const std::vector<Row> rows, RowsOf(samples));
  const std::vector<int64_t> shape = {std::ssize(rows), length > 0 ? length : lengths_.most};
  const at::Tensor counting = at::arange(shape[1], at::kLong);
  const at::Tensor ids = at::zeros(shape, at::kLong);
  const at::Tensor labels = at::full(shape, kIgnoredLabel, at::kLong);
  const at::Tensor mask = at::zeros(shape, at::kLong);
  const at::Tensor positions = at::empty(shape, at::kLong);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    int64_t filled = 0;
    for (const TokenRange& document : rows[row].documents) {
      ASSIGN_OR_RETURN(const auto tokens, rows[row].source->Read(document));
      ids[row].narrow(0, filled, document.size()).copy_(tokens.first);
      labels[row].narrow(0, filled, document.size()).copy_(tokens.second);
      // The padding continues the last document.
      positions[row].slice(0, filled).copy_(counting.slice(0, 0, shape[1] - filled));
      filled += document.size();
    }
    mask[row].slice(0, 0, filled).fill_(1);
  }

  const std::map<std::string_view, at::Tensor> all = {{"input_ids", ids},
                                                      {"labels", labels},
                                                      {"attention_mask", mask},
                                                      {"position_ids", positions}};
  std::vector<at::Tensor> batch;
  for (const std::optional<Input>& input : inputs_)
    batch.push_back(input ? all.at(input->name).to(input->dtype) : at::Tensor());
  return batch;
}

absl::Status TokenRows::Verify() const {
  Errors errors;
  for (const TokenSource& source : sources_) errors.Check(source.Verify());
  return errors.status();
}

}  // namespace lockstep
