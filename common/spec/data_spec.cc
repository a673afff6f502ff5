#include "common/spec/data_spec.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/spec/ranges.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int kMaxSequenceLength = 1 << 24;
constexpr int kMaxSources = 1024;

absl::Status CheckSynthetic(const std::string& field, const v1::Data& data,
                            const v1::Model& model) {
  if (ModelSources(model).size() == 1 && model.layers().empty() && !model.has_regnet())
    return BadInput(field, " applies only to model.layers and model.regnet");
  Errors errors;
  if (data.has_sequence_length()) errors.Add(field, " takes no sequence_length; remove it");
  errors.Check(CheckRange(field + ".samples", data.synthetic().samples(), 1, kMaxSteps));
  int64_t elements = 1;
  for (const int size : data.synthetic().shape()) {
    const int64_t most = (int64_t{1} << 32) / elements;
    if (errors.Check(CheckRange("a size in " + field + ".shape", size, 1, most))) elements *= size;
  }
  return errors.status();
}

absl::Status CheckSequenceLength(const std::string& field, const v1::Data& data) {
  if (data.has_tensors() || data.has_images()) {
    if (!data.has_sequence_length()) return absl::OkStatus();
    return BadInput(field, ".sequence_length does not apply to ", field,
                    ".tensors or .images, whose rows have a size of their own; remove it");
  }
  if (!data.has_sequence_length()) {
    return BadInput(field, ".sequence_length is missing; give the number of tokens in a sample");
  }
  return CheckRange(field + ".sequence_length", data.sequence_length(), 2, kMaxSequenceLength);
}

// Whether the data's samples have borders, as those of a prepared folder do.
bool HasSamples(const v1::Data& data) {
  return HasDataset(data) || data.has_prepared() ||
         std::ranges::any_of(data.mix(), &v1::Data::Source::has_prepared);
}

absl::Status CheckColumns(const std::string& field, bool has_dataset,
                          const google::protobuf::Map<std::string, std::string>& columns) {
  constexpr auto kRoles =
      std::to_array<std::string_view>({"text", "label", "messages", "conversations", "tools",
                                       "system", "prompt", "completion", "chosen", "rejected"});
  if (!has_dataset && !columns.empty())
    return BadInput(field, ".columns applies only to ", field, ".dataset; remove it");
  Errors errors;
  for (const auto& [key, name] : columns) {
    if (std::ranges::count(kRoles, key) > 0) continue;
    errors.Add(field, ".columns has the key ", key, "; give one of ", absl::StrJoin(kRoles, ", "),
               ", as in {text: body}");
  }
  return errors.status();
}

absl::Status CheckMix(const std::string& field, const v1::Data& data) {
  if (data.source_case() != v1::Data::SOURCE_NOT_SET)
    return BadInput(field, " has both mix and another source; move that into the mix");
  RETURN_IF_ERROR(
      CheckRange("the number of sources in " + field + ".mix", data.mix_size(), 1, kMaxSources));
  Errors errors;
  for (int i = 0; i < data.mix_size(); ++i) {
    const v1::Data::Source& source = data.mix(i);
    const std::string name = absl::StrCat(field, ".mix[", i, "]");
    if (source.source_case() == v1::Data::Source::SOURCE_NOT_SET)
      errors.Add(name, " has no source; give dataset, prepared or tokens");
    if (source.has_dataset() && source.dataset().empty())
      errors.Add(name, ".dataset is empty; give a path");
    errors.Check(source.has_weight()
                     ? CheckPositive(name + ".weight", source.weight())
                     : BadInput(name, ".weight is missing; give the source's share of the rows"));
    errors.Check(CheckColumns(name, source.has_dataset(), source.columns()));
  }
  return errors.status();
}

absl::Status CheckDataset(const std::string& field, const v1::Data& data) {
  Errors errors;
  for (const auto& [key, is_given] :
       {std::pair{"truncate", data.has_truncate()}, {"packing", data.packing()}}) {
    if (is_given && !HasSamples(data))
      errors.Add(field, ".", key, " applies only to ", field, ".dataset and .prepared; remove it");
  }
  for (const auto& [key, is_given] : {std::pair{"chat_template", data.has_chat_template()},
                                      {"chat_template_kwargs", data.has_chat_template_kwargs()},
                                      {"allow_unused", !data.allow_unused().empty()}}) {
    if (is_given && !HasDataset(data))
      errors.Add(field, ".", key, " applies only to ", field, ".dataset; give that, or remove it");
  }
  errors.Check(CheckColumns(field, HasDataset(data), data.columns()));
  if (data.has_dataset() && data.dataset().empty())
    errors.Add(field, ".dataset is empty; give a path");
  return errors.status();
}

absl::Status CheckTokenizer(const std::string& field, const v1::Data& data,
                            const v1::Model& model) {
  if (data.has_tokenizer() && data.has_tokenizer_folder())
    return BadInput(field, " has both tokenizer and tokenizer_folder; keep one");
  if (data.has_tokenizer() && !data.has_text())
    return BadInput(field, ".tokenizer applies only to ", field, ".text; remove it");
  if (data.has_tokenizer_folder() && !data.has_text() && !HasSamples(data))
    return BadInput(field, ".tokenizer applies only to ", field,
                    ".dataset, .prepared and .text; remove it");
  if (ModelSources(model).size() != 1 || model.has_hugging_face() || data.has_tokenizer_folder())
    return absl::OkStatus();
  if (HasDataset(data)) {
    return BadInput(field, ".dataset needs a tokenizer, which only a model.hugging_face brings; ",
                    "give ", field, ".tokenizer a folder or an hf:// name");
  }
  if (!data.has_text() || data.tokenizer() == v1::Data::BYTES) return absl::OkStatus();
  return BadInput(field, ".text needs `tokenizer: bytes` or a tokenizer's folder, since only a ",
                  "model.hugging_face folder brings a tokenizer");
}

}  // namespace

std::vector<std::string> ModelSources(const v1::Model& model) {
  std::vector<std::string> sources;
  if (const auto* field = v1::Model::descriptor()->FindFieldByNumber(model.source_case()))
    sources.emplace_back(field->name());
  if (!model.layers().empty()) sources.emplace_back("layers");
  return sources;
}

void FillValidationDefaults(const v1::Data& training, v1::Data& data) {
  if (data.has_synthetic() && !data.synthetic().has_seed()) data.mutable_synthetic()->set_seed(1);
  const bool has_samples = HasSamples(data);
  if (has_samples && !data.has_truncate() && training.has_truncate())
    data.set_truncate(training.truncate());
  if (has_samples && !data.has_packing() && training.has_packing())
    data.set_packing(training.packing());
  if ((has_samples || data.has_text() || data.has_tokens()) && !data.has_sequence_length() &&
      training.has_sequence_length()) {
    data.set_sequence_length(training.sequence_length());
  }
  if (!data.has_tokenizer() && !data.has_tokenizer_folder()) {
    if (data.has_text() && training.has_tokenizer()) data.set_tokenizer(training.tokenizer());
    if ((has_samples || data.has_text()) && training.has_tokenizer_folder())
      data.set_tokenizer_folder(training.tokenizer_folder());
  }
  if (IsJsonLines(data.text()) && !data.has_field() && training.has_field()) {
    data.set_field(training.field());
  }
}

absl::Status CheckData(const std::string& field, const v1::Data& data, const v1::Model& model) {
  if (data.source_case() == v1::Data::SOURCE_NOT_SET && data.mix().empty()) {
    return BadInput(field, " is missing; give one of ", field,
                    ".dataset, .prepared, .mix, .tokens, .tensors, .text, .images and .synthetic");
  }
  constexpr int64_t kMaxOffset = int64_t{1} << 56;
  Errors errors;
  if (!data.mix().empty()) errors.Check(CheckMix(field, data));
  errors.Check(CheckDataset(field, data));
  errors.Check(CheckTokenizer(field, data, model));
  if (data.has_field() && !IsJsonLines(data.text()))
    errors.Add(field, ".field applies only to a text file named *.jsonl or *.ndjson");
  errors.Check(CheckRange(field + ".offset", data.offset(), -kMaxOffset, kMaxOffset));
  errors.Check(data.has_synthetic() ? CheckSynthetic(field + ".synthetic", data, model)
                                    : CheckSequenceLength(field, data));
  return errors.status();
}

bool HasDataset(const v1::Data& data) {
  return data.has_dataset() || std::ranges::any_of(data.mix(), &v1::Data::Source::has_dataset);
}

const std::string& TokenizerFolder(const v1::Data& data, const v1::Model& model) {
  return data.has_tokenizer_folder() ? data.tokenizer_folder() : model.hugging_face();
}

bool IsJsonLines(std::string_view path) {
  return absl::EndsWithIgnoreCase(path, ".jsonl") || absl::EndsWithIgnoreCase(path, ".ndjson");
}

}  // namespace lockstep
