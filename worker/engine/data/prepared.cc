#include "worker/engine/data/prepared.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cstring>

#include "common/formats/prepared_folder.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "worker/engine/files/npy.h"

namespace lockstep {
namespace {

// Computes one row of integers.
using RowMaker = std::function<absl::StatusOr<at::Tensor>(int64_t row)>;

// The bytes of an int64 array whose rows are computed as they are read.
class ComputedRows final : public Readable {
 public:
  ComputedRows(std::string name, const StoredTensor& stored, RowMaker make)
      : name_(std::move(name)),
        bytes_(stored.bytes()),
        row_bytes_(bytes_ / stored.shape[0]),
        make_(std::move(make)) {}

  const std::string& name() const override { return name_; }
  absl::StatusOr<int64_t> Size() const override { return bytes_; }

  absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const override {
    for (int64_t done = 0; done < size;) {
      ASSIGN_OR_RETURN(const at::Tensor row, make_((offset + done) / row_bytes_));
      const at::Tensor wide = row.to(at::kLong).contiguous();
      const int64_t skipped = (offset + done) % row_bytes_;
      const int64_t count = std::min(size - done, row_bytes_ - skipped);
      std::memcpy(static_cast<char*>(destination) + done,
                  static_cast<const char*>(wide.const_data_ptr()) + skipped, count);
      done += count;
    }
    return absl::OkStatus();
  }

 private:
  std::string name_;
  int64_t bytes_;
  int64_t row_bytes_;
  RowMaker make_;
};

Array ComputedArray(const std::string& name, std::vector<int64_t> shape, RowMaker make) {
  const StoredTensor stored = {.dtype = "I64", .shape = std::move(shape)};
  return {{name, std::make_shared<ComputedRows>(name, stored, std::move(make))},
          stored,
          /*is_computed=*/true};
}

absl::StatusOr<int64_t> ElementAt(const Array& array, int64_t index) {
  ASSIGN_OR_RETURN(const at::Tensor element, array.Read(index, 1));
  return element.item<int64_t>();
}

absl::Status DamagedFolder(std::string_view path, std::string_view cause) {
  return BadInput(path, " is damaged, as ", cause, "; run `lockstep prepare` again");
}

absl::StatusOr<TokenRange> RangeOfSample(const Array& ends, int64_t tokens, int64_t sample) {
  TokenRange range;
  if (sample > 0) {
    ASSIGN_OR_RETURN(range.begin, ElementAt(ends, sample - 1));
  }
  ASSIGN_OR_RETURN(range.end, ElementAt(ends, sample));
  if (range.begin >= 0 && range.begin < range.end && range.end <= tokens) return range;
  return DamagedFolder(ends.input.name, absl::StrCat("sample ", sample, " has no tokens"));
}

}  // namespace

absl::StatusOr<Prepared> Prepared::Open(const std::string& path, const Inputs& inputs) {
  Prepared folder;
  folder.path_ = path;
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(path, kPreparedFile));
  ASSIGN_OR_RETURN(const Json facts, file.ReadJson());
  if (const Json version = facts.value("format_version", Json());
      !version.is_number_integer() || version < 1 || version > kPreparedFormatVersion) {
    return BadInput(file.name, " has format version ", version.dump(),
                    ", and this release reads versions 1 to ", kPreparedFormatVersion,
                    "; upgrade Lockstep");
  }
  ASSIGN_OR_RETURN(folder.tokens_, OpenNpy(inputs, path, kPreparedTokensFile));
  ASSIGN_OR_RETURN(folder.ends_, OpenNpy(inputs, path, kPreparedEndsFile));
  ASSIGN_OR_RETURN(folder.labels_, OpenNpy(inputs, path, kPreparedLabelsFile));
  if (facts["format_version"] > 1) {
    if (!inputs.Has(path, kPreparedTargetsFile))
      return DamagedFolder(path, absl::StrCat("it lacks ", kPreparedTargetsFile));
    ASSIGN_OR_RETURN(folder.targets_, OpenNpy(inputs, path, kPreparedTargetsFile));
  }
  try {
    const int64_t samples = facts.at("samples");
    folder.has_pairs_ = folder.targets_ && facts.at("kind") == "pairs";
    if (samples < 1 || (folder.has_pairs_ && samples % 2 != 0) ||
        (folder.targets_ && facts.at("tokens") != folder.targets_->stored.elements()) ||
        facts.at("tokens") != folder.tokens_.stored.elements() ||
        samples != folder.ends_.stored.elements() ||
        folder.labels_.stored.elements() != (facts.at("classes") == 0 ? 0 : samples))
      return DamagedFolder(path, "its files do not belong together");
    facts.at("label_names").get_to(folder.label_names_);
    folder.tokenizer_digest_ = facts.at("tokenizer_sha256");
    folder.longest_ = facts.at("longest");
    folder.pad_token_ = facts.at("pad_token");
    folder.special_before_ = facts.at("special_before").get<uint16_t>();
    folder.special_after_ = facts.at("special_after").get<uint16_t>();
    folder.truncates_left_ = facts.at("truncation_side") == "left";
    folder.plan_.set_path(path);
    folder.plan_.set_samples(folder.has_pairs_ ? samples / 2 : samples);
    folder.plan_.set_rows(folder.plan_.samples());
    folder.plan_.set_share(1);
    for (const Json& passage : facts.value("example", Json::array())) {
      v1::SourcePlan::Passage& shown = *folder.plan_.add_example();
      shown.set_text(passage.at(0).get<std::string>());
      shown.set_is_target(passage.at(1).get<bool>());
    }
  } catch (const Json::exception& error) {
    return DamagedFolder(file.name, error.what());
  }
  return folder;
}

absl::StatusOr<TokenRange> Prepared::RangeOf(int64_t sample) const {
  return RangeOfSample(ends_, tokens_.stored.elements(), sample);
}

absl::Status Prepared::VisitLengths(
    int64_t window, const std::function<absl::Status(int64_t, std::span<int64_t>)>& visit) const {
  int64_t previous = 0;
  for (int64_t first = 0; first < samples(); first += window) {
    ASSIGN_OR_RETURN(const at::Tensor read, ends_.Read(first, std::min(window, samples() - first)));
    const at::Tensor ends = read.to(at::kLong);
    const std::span lengths(ends.data_ptr<int64_t>(), ends.numel());
    for (int64_t& length : lengths) {
      if (length <= previous || length > tokens_.stored.elements())
        return DamagedFolder(ends_.input.name, "a sample has no tokens");
      const int64_t begin = std::exchange(previous, length);
      length -= begin;
    }
    RETURN_IF_ERROR(visit(first, lengths));
  }
  return absl::OkStatus();
}

absl::Status Prepared::CheckLengths(int64_t length) const {
  if (longest_ <= length) return absl::OkStatus();
  int64_t longer = 0;
  RETURN_IF_ERROR(VisitLengths(1 << 20, [&](int64_t /*first*/, std::span<int64_t> lengths) {
    longer += std::ranges::count_if(lengths, [&](int64_t one) { return one > length; });
    return absl::OkStatus();
  }));
  return BadInput(path_, " has ", Counted(longer, "sample"), " of more than ", length,
                  " tokens, and the longest has ", longest_,
                  "; raise sequence_length, or give `truncate: true`");
}

// Returns the model's number for each of the folder's labels. Labels with no names keep theirs.
absl::StatusOr<std::vector<int64_t>> Prepared::LabelNumbers(
    const std::vector<std::string>& wanted) const {
  std::map<std::string_view, int64_t> by_name;
  for (int64_t number = 0; number < std::ssize(wanted); ++number) by_name[wanted[number]] = number;
  std::vector<int64_t> numbers;
  std::vector<std::string> unknown;
  for (const std::string& name : label_names_) {
    if (!by_name.contains(name)) unknown.push_back(name);
    numbers.push_back(by_name.contains(name) ? by_name[name] : -1);
  }
  if (unknown.empty()) return numbers;
  return BadInput(path_, " has the labels ", BoundedList(unknown), ", but the model's are ",
                  BoundedList(wanted));
}

absl::StatusOr<std::map<std::string, Array>> Prepared::PaddedRows(const TextSource& source) const {
  if (source.labels.empty()) {
    return BadInput(path_, " has labels, but the model is no classifier; give a ",
                    "model.hugging_face with `task: sequence_classification`");
  }
  if (source.spec.packing()) return BadInput("packing does not apply to a classifier; remove it");
  const int64_t length = source.spec.sequence_length();
  if (!source.spec.truncate()) RETURN_IF_ERROR(CheckLengths(length));
  if (longest_ > length && length <= special_before_ + special_after_)
    return BadInput("sequence_length ", length, " leaves no room beside the special tokens");
  ASSIGN_OR_RETURN(const std::vector<int64_t> numbers, LabelNumbers(source.labels));

  const auto range_of = std::bind_front(RangeOfSample, ends_, tokens_.stored.elements());
  // A sample that is too long keeps this many tokens of its start, and the rest from its end.
  const int64_t kept = truncates_left_ ? special_before_ : length - special_after_;
  const auto ids = [=, tokens = tokens_, pad = source.pad_token.value_or(pad_token_)](
                       int64_t row) -> absl::StatusOr<at::Tensor> {
    ASSIGN_OR_RETURN(const TokenRange range, range_of(row));
    const int64_t count = range.end - range.begin;
    ASSIGN_OR_RETURN(const at::Tensor start,
                     tokens.Read(range.begin, count > length ? kept : count));
    if (count <= length) return at::constant_pad_nd(start, {0, length - count}, pad);
    ASSIGN_OR_RETURN(const at::Tensor end, tokens.Read(range.end - (length - kept), length - kept));
    return at::cat({start, end});
  };
  const auto mask = [=](int64_t row) -> absl::StatusOr<at::Tensor> {
    ASSIGN_OR_RETURN(const TokenRange range, range_of(row));
    const int64_t count = std::min(length, range.end - range.begin);
    return at::constant_pad_nd(at::ones({count}, at::kLong), {0, length - count});
  };
  const auto label = [numbers, labels = labels_](int64_t row) -> absl::StatusOr<at::Tensor> {
    ASSIGN_OR_RETURN(const at::Tensor own, labels.Read(row, 1));
    if (numbers.empty()) return own;
    const auto index = own.item<int64_t>();
    if (index >= 0 && index < std::ssize(numbers)) return own.new_full({1}, numbers[index]);
    return DamagedFolder(labels.input.name, absl::StrCat("sample ", row, " has no label"));
  };
  const int64_t samples = ends_.stored.elements();
  return std::map<std::string, Array>{
      {"input_ids", ComputedArray(path_, {samples, length}, ids)},
      {"attention_mask", ComputedArray(path_, {samples, length}, mask)},
      {"labels", ComputedArray(path_, {samples}, label)}};
}

absl::Status Prepared::CompareTokenizer(const TextSource& source, const Inputs& inputs,
                                        const TextWork& work,
                                        std::vector<std::string>& warnings) const {
  const std::string member = "tokenizer.json";
  if (work.kind == TextWork::kRead || tokenizer_digest_.empty() ||
      !inputs.Has(source.model_folder, member))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(source.model_folder, member));
  ASSIGN_OR_RETURN(const std::string digest, file.Digest());
  if (digest == tokenizer_digest_) return absl::OkStatus();
  warnings.push_back(
      absl::StrCat(path_, " was tokenised with another tokenizer.json than ", file.name,
                   "; unless the two give the same ids, run `lockstep prepare` again"));
  return absl::OkStatus();
}

}  // namespace lockstep
