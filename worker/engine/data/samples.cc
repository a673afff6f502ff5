#include "worker/engine/data/samples.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "common/errors.h"
#include "common/status.h"
#include "worker/engine/data/fit.h"
#include "worker/engine/data/table.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

// Returns a column of the shape of `like`, whose elements are drawn from the integers in [1, 2).
Column Ones(const Input& input, const Column& like) {
  return {.array = {.input = {}, .stored = like.array.stored},
          .input = input,
          .drawn = {{RandomKey(), {Distribution::kIntegers, 1, 2}}}};
}

}  // namespace

absl::StatusOr<Samples> Samples::Open(const std::string& field, TextSource source,
                                      const std::vector<Input>& wanted, const Inputs& inputs,
                                      const TextWork& work) {
  const bool has_tensors = source.spec.has_tensors();
  Samples samples;
  samples.field_ = field + (has_tensors                  ? ".tensors"
                            : source.spec.has_text()     ? ".text"
                            : source.spec.has_prepared() ? ".prepared"
                            : source.spec.has_tokens()   ? ".tokens"
                                                         : ".mix");
  if (source.spec.has_prepared()) {
    ASSIGN_OR_RETURN(const Prepared folder,
                     Within(samples.field_, Prepared::Open(source.spec.prepared(), inputs)));
    samples.sources_ = {folder.plan()};
    if (folder.has_labels()) samples.has_label_names_ = folder.has_label_names();
  }
  if (!source.spec.mix().empty() || (source.spec.has_prepared() && !samples.has_label_names_)) {
    ASSIGN_OR_RETURN(samples.token_rows_,
                     Within(samples.field_, TokenRows::Open(std::move(source), wanted, inputs, work,
                                                            samples.warnings_)));
    samples.size_ = samples.token_rows_->size();
    samples.sources_ = samples.token_rows_->plans();
    return samples;
  }
  ASSIGN_OR_RETURN(Table table,
                   Within(samples.field_, OpenTable(std::move(source), wanted, inputs, work)));
  for (const Input& input : wanted) {
    std::optional<Column>& column = samples.columns_.emplace_back();
    if (!table.arrays.contains(input.name)) {
      if (input.is_ones_if_absent && samples.columns_[0])
        column = Ones(input, *samples.columns_[0]);
      continue;
    }
    const Array& array = table.arrays.at(input.name);
    column = {array, input,
              array.input.name + (has_tensors || array.is_computed ? ": " + input.name : "")};
    samples.size_ = array.stored.shape[0];
  }
  samples.warnings_ = std::move(table.warnings);
  if (table.faults.empty()) return samples;
  // The job is refused before anyone calls Verify, so this refusal lists the wrong values too.
  std::vector<std::string> warnings;
  for (std::string& fault : samples.ValueFaults({}, warnings))
    table.faults.push_back(std::move(fault));
  return Within(samples.field_, ErrorsOf(table.faults));
}

absl::Status Samples::Verify(const FirstStep& step, std::vector<std::string>& warnings) const {
  warnings.insert(warnings.end(), warnings_.begin(), warnings_.end());
  return Within(field_,
                token_rows_ ? token_rows_->Verify() : ErrorsOf(ValueFaults(step, warnings)));
}

std::vector<std::string> Samples::ValueFaults(const FirstStep& step,
                                              std::vector<std::string>& warnings) const {
  std::vector<std::string> faults;
  const Column* previous = nullptr;
  bool has_previous_failed = false;
  for (const std::optional<Column>& column : columns_) {
    if (!column || !column->array.input.file) continue;
    // The labels of a file of tokens are those same tokens. They can only add a fault if the model
    // has other bounds for them.
    if (previous != nullptr && previous->name == column->name &&
        (has_previous_failed ||
         AcceptedIntegers(previous->input) == AcceptedIntegers(column->input)))
      continue;
    const absl::Status status = column->Verify(step, warnings);
    if (!status.ok()) faults.emplace_back(status.message());
    previous = &*column;
    has_previous_failed = !status.ok();
  }
  return faults;
}

Samples Samples::Synthetic(int64_t count, uint64_t seed, const std::vector<Input>& wanted,
                           const std::vector<std::vector<int64_t>>& shapes) {
  Samples samples;
  samples.size_ = count;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Distribution classes = {Distribution::kIntegers, 0,
                                  static_cast<double>(wanted[i].elements.most) + 1};
    // Setting the top two bits of the counter keeps these numbers apart from all other uses of a
    // seed.
    const RandomKey key = {seed, uint64_t{3} << 62 | i};
    Column column = {
        .array = {},
        .input = wanted[i],
        .drawn = {{key, wanted[i].is_label ? classes : Distribution{Distribution::kNormal}}}};
    column.array.stored.shape = shapes[i];
    column.array.stored.shape.insert(column.array.stored.shape.begin(), count);
    samples.columns_.emplace_back(std::move(column));
  }
  return samples;
}

absl::StatusOr<Samples> Samples::OfImages(const v1::Data& spec,
                                          std::shared_ptr<const Images> images,
                                          const std::vector<Input>& wanted) {
  const auto is_float = [](const Input& input) { return c10::isFloatingType(input.dtype); };
  if (std::ranges::count_if(wanted, is_float) != spec.crops_size() ||
      std::ssize(wanted) > spec.crops_size() + 1) {
    return BadInput("it gives an input for each of its ", spec.crops_size(),
                    " crops and a class, but the model takes ", InputNames(wanted));
  }
  Samples samples;
  samples.size_ = images->size();
  std::vector<std::string> faults;
  auto crop = spec.crops().begin();
  for (const Input& input : wanted) {
    Array array = {.input = {},
                   .stored = {.dtype = is_float(input) ? "F32" : "I64", .shape = {samples.size_}}};
    std::vector<int64_t>& shape = array.stored.shape;
    if (is_float(input)) {
      if (crop->count() > 1 || input.shape.size() == 5) shape.push_back(crop->count());
      shape.insert(shape.end(), {3, crop->size(), crop->size()});
      ++crop;
    } else if (!AcceptedIntegers(input).Contains(std::ssize(images->classes()) - 1)) {
      faults.push_back(absl::StrCat("it has ", images->classes().size(),
                                    " classes, but the model has ",
                                    AcceptedIntegers(input).most + 1));
    }
    for (const std::string& fault : LayoutFaults(array.stored, input))
      faults.push_back(absl::StrCat("as ", input.name, ": ", fault));
    samples.columns_.emplace_back(Column{array, input});
  }
  RETURN_IF_ERROR(ErrorsOf(faults));
  samples.images_ = std::move(images);
  return samples;
}

absl::Status Samples::ReadImage(int64_t index, RandomKey key, int64_t row,
                                const Batch& batch) const {
  ASSIGN_OR_RETURN(const std::vector<at::Tensor> crops, images_->Crops(index, key));
  auto crop = crops.begin();
  for (const at::Tensor& column : batch) {
    column.is_floating_point() ? column[row].copy_(crop++->view_as(column[row]))
                               : column[row].fill_(images_->ClassOf(index));
  }
  return absl::OkStatus();
}

std::vector<int64_t> Samples::Pick(int64_t first, int64_t count,
                                   std::optional<uint64_t> seed) const {
  if (!token_rows_) return SamplesFrom(first, count, size_, seed);
  std::vector<int64_t> picks(count);
  for (int64_t i = 0; i < count; ++i) picks[i] = token_rows_->At(first + i, seed);
  return picks;
}

Batch Samples::Shapes(int64_t rows) const {
  if (token_rows_) return token_rows_->Shapes(rows);
  Batch batch;
  for (const std::optional<Column>& column : columns_) {
    at::Tensor& tensor = batch.emplace_back();
    if (!column) continue;
    std::vector<int64_t> shape = column->array.stored.shape;
    shape[0] = rows;
    tensor = at::empty(shape, at::TensorOptions(column->input.dtype).device(at::kMeta));
  }
  return batch;
}

absl::StatusOr<Batch> Samples::Read(std::span<const int64_t> rows, uint64_t seed, int64_t position,
                                    int64_t length) const {
  if (token_rows_) return Within(field_, token_rows_->Read(rows, length));
  Batch batch = Shapes(std::ssize(rows));
  for (size_t i = 0; i < batch.size(); ++i) {
    const std::optional<Column>& column = columns_[i];
    if (!column) continue;
    batch[i] = at::empty(batch[i].sizes(), column->input.dtype);
    if (images_) continue;
    const at::Tensor flat = batch[i].view({std::ssize(rows), -1});
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      if (const auto& drawn = column->drawn) {
        FillRandom(flat[row], rows[row] * flat.size(1), drawn->first, drawn->second);
        continue;
      }
      ASSIGN_OR_RETURN(const at::Tensor values, Within(field_, column->ReadRow(rows[row])));
      flat[row].copy_(values);
    }
  }
  for (int64_t row = 0; images_ && row < std::ssize(rows); ++row) {
    // Setting only the second-highest bit of the counter keeps these numbers apart from all other
    // uses of a seed.
    const RandomKey key = {seed, uint64_t{1} << 62 | static_cast<uint64_t>(position + row)};
    RETURN_IF_ERROR(ReadImage(rows[row], key, row, batch));
  }
  return batch;
}

}  // namespace lockstep
