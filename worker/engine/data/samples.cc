#include "worker/engine/data/samples.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <format>
#include <map>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "worker/engine/files/npy.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

using Table = std::map<std::string, Array>;

const Input* FindInput(const std::vector<Input>& wanted, std::string_view name) {
  const auto found = std::ranges::find(wanted, name, &Input::name);
  return found == wanted.end() ? nullptr : &*found;
}

std::string Names(const std::vector<Input>& wanted) {
  return absl::StrJoin(wanted, ", ",
                       [](std::string* out, const Input& input) { *out += input.name; });
}

absl::StatusOr<Table> OpenTokens(TextSource source, const std::vector<Input>& wanted,
                                 const Inputs& inputs, const TextWork& work) {
  const Input* ids = FindInput(wanted, "input_ids");
  if (ids == nullptr)
    return BadInput("the model takes ", Names(wanted), ", not input_ids; give `tensors`");
  Array tokens;
  if (source.spec.has_text()) {
    source.ids = ids->elements;
    ASSIGN_OR_RETURN(tokens, TokensOfText(source, inputs, work));
  } else {
    ASSIGN_OR_RETURN(tokens.input, inputs.Open(source.spec.tokens()));
    ASSIGN_OR_RETURN(tokens.stored, Within(tokens.input.name, ReadNpyHeader(*tokens.input.file)));
  }
  const int64_t length = source.spec.sequence_length();
  if (tokens.stored.elements() < length) {
    return BadInput(tokens.input.name, " has ", tokens.stored.elements(),
                    " tokens, fewer than one sample of sequence_length ", length);
  }
  tokens.stored.shape = {tokens.stored.elements() / length, length};
  Table table = {{"input_ids", tokens}};
  if (FindInput(wanted, "labels") != nullptr) table["labels"] = tokens;
  return table;
}

absl::StatusOr<Table> OpenTensors(const v1::Data& spec, const std::vector<Input>& wanted,
                                  const Inputs& inputs) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.tensors()));
  ASSIGN_OR_RETURN(Table table, OpenSafetensors(file));
  for (const auto& [name, array] : table) {
    if (FindInput(wanted, name) == nullptr) {
      return BadInput(file.name, " has a tensor ", name, ", but the model takes ", Names(wanted));
    }
    if (array.stored.shape.empty() || array.stored.elements() == 0) {
      return BadInput(file.name, ": ", name, " has no rows, or empty ones");
    }
  }
  return table;
}

absl::Status CheckShape(const Array& array, const Input& input) {
  const std::vector<int64_t>& shape = array.stored.shape;
  if (shape.size() != input.shape.size()) {
    return BadInput("it has the shape ", ShapeText(shape), ", but the model takes ",
                    input.shape.size(), " dims");
  }
  for (size_t dim = 1; dim < shape.size(); ++dim) {
    const auto [least, most] = input.shape[dim];
    if (input.shape[dim].Contains(shape[dim])) continue;
    return BadInput("it has the shape ", ShapeText(shape), ", but in dim ", dim,
                    input.name == "input_ids" ? ", the sequence_length," : "", " the model takes ",
                    least == most        ? "exactly "
                    : shape[dim] < least ? "at least "
                                         : "at most ",
                    std::clamp(shape[dim], least, most));
  }
  ASSIGN_OR_RETURN(const at::ScalarType type, ScalarTypeOf(array.stored.dtype));
  const bool is_mask = input.elements == Bounds{0, 1};
  if (c10::isFloatingType(type) != c10::isFloatingType(input.dtype) && !is_mask) {
    return BadInput("it has the dtype ", array.stored.dtype, ", but the model takes ",
                    c10::isFloatingType(input.dtype) ? "floats" : "integers");
  }
  return absl::OkStatus();
}

absl::Status CheckElements(const Array& array, const Input& input) {
  constexpr int64_t kElementsPerRead = 1 << 18;
  if (input.elements == Bounds()) return absl::OkStatus();
  const int64_t total = array.stored.elements();
  for (int64_t first = 0; first < total; first += kElementsPerRead) {
    ASSIGN_OR_RETURN(const at::Tensor read,
                     array.Read(first, std::min(kElementsPerRead, total - first)));
    const at::Tensor numbers = read.to(at::kDouble);
    const double* values = numbers.const_data_ptr<double>();
    const auto [least, most] = std::pair<double, double>(input.elements.least, input.elements.most);
    for (int64_t i = 0, count = numbers.numel(); i < count; ++i) {
      const double value = values[i];
      if (value >= least && value <= most &&
          value == static_cast<double>(static_cast<int64_t>(value)))
        continue;
      if (input.is_label && value == kIgnoredLabel) continue;
      return BadInput("sample ", (first + i) / (total / array.stored.shape[0]), " holds ",
                      std::format("{}", value), ", but the model takes ", input.elements.least,
                      " to ", input.elements.most, input.is_label ? ", or -100" : "");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckTable(const Table& table, const v1::Data& spec,
                        const std::vector<Input>& wanted) {
  const Array* first = nullptr;
  for (const Input& input : wanted) {
    const auto found = table.find(input.name);
    if (found == table.end()) {
      if (input.is_optional) continue;
      return BadInput(spec.has_tensors() ? spec.tensors() : "a file of tokens", " has no ",
                      input.name, "; the model takes ", Names(wanted));
    }
    const Array& array = found->second;
    const std::string where =
        spec.has_tensors() ? absl::StrCat(array.input.name, ": ", input.name) : array.input.name;
    RETURN_IF_ERROR(Within(where, CheckShape(array, input)));
    if (first == nullptr) first = &array;
    if (array.stored.shape[0] != first->stored.shape[0] ||
        (input.has_first_shape && array.stored.shape != first->stored.shape)) {
      return BadInput(where, " has the shape ", ShapeText(array.stored.shape),
                      ", which does not go with ", wanted[0].name, "'s ",
                      ShapeText(first->stored.shape));
    }
    // Text needs no check here, as its ids were checked while it was tokenised. The labels of a
    // file of tokens are those same tokens.
    if (spec.has_tensors() || (spec.has_tokens() && input.name == "input_ids")) {
      RETURN_IF_ERROR(Within(where, CheckElements(array, input)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Samples> Samples::Open(const std::string& field, TextSource source,
                                      const std::vector<Input>& wanted, const Inputs& inputs,
                                      const TextWork& work) {
  const v1::Data spec = source.spec;
  const std::string where = field + (spec.has_tensors() ? ".tensors"
                                     : spec.has_text()  ? ".text"
                                                        : ".tokens");
  ASSIGN_OR_RETURN(
      const Table table,
      Within(where, spec.has_tensors() ? OpenTensors(spec, wanted, inputs)
                                       : OpenTokens(std::move(source), wanted, inputs, work)));
  RETURN_IF_ERROR(Within(where, CheckTable(table, spec, wanted)));
  Samples samples;
  for (const Input& input : wanted) {
    std::optional<Column>& column = samples.columns_.emplace_back();
    if (!table.contains(input.name)) continue;
    column = {table.at(input.name), input.dtype};
    samples.size_ = column->array.stored.shape[0];
  }
  return samples;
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
    Column column = {{},
                     wanted[i].dtype,
                     {{key, wanted[i].is_label ? classes : Distribution{Distribution::kNormal}}}};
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
                    " crops and a class, but the model takes ", Names(wanted));
  }
  Samples samples;
  samples.size_ = images->size();
  auto crop = spec.crops().begin();
  for (const Input& input : wanted) {
    Array array = {.input = {},
                   .stored = {.dtype = is_float(input) ? "F32" : "I64", .shape = {samples.size_}}};
    std::vector<int64_t>& shape = array.stored.shape;
    if (is_float(input)) {
      if (crop->count() > 1 || input.shape.size() == 5) shape.push_back(crop->count());
      shape.insert(shape.end(), {3, crop->size(), crop->size()});
      ++crop;
    } else if (!input.elements.Contains(std::ssize(images->classes()) - 1)) {
      return BadInput("it has ", images->classes().size(), " classes, but the model has ",
                      input.elements.most + 1);
    }
    RETURN_IF_ERROR(Within("as " + input.name, CheckShape(array, input)));
    samples.columns_.emplace_back(Column{array, input.dtype});
  }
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

Batch Samples::Shapes(int64_t rows) const {
  Batch batch;
  for (const std::optional<Column>& column : columns_) {
    at::Tensor& tensor = batch.emplace_back();
    if (!column) continue;
    std::vector<int64_t> shape = column->array.stored.shape;
    shape[0] = rows;
    tensor = at::empty(shape, at::TensorOptions(column->dtype).device(at::kMeta));
  }
  return batch;
}

absl::StatusOr<Batch> Samples::Read(std::span<const int64_t> rows, uint64_t seed,
                                    int64_t position) const {
  Batch batch = Shapes(std::ssize(rows));
  for (size_t i = 0; i < batch.size(); ++i) {
    const std::optional<Column>& column = columns_[i];
    if (!column) continue;
    batch[i] = at::empty(batch[i].sizes(), column->dtype);
    if (images_) continue;
    const at::Tensor flat = batch[i].view({std::ssize(rows), -1});
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      if (const auto& drawn = column->drawn) {
        FillRandom(flat[row], rows[row] * flat.size(1), drawn->first, drawn->second);
        continue;
      }
      ASSIGN_OR_RETURN(const at::Tensor values,
                       column->array.Read(rows[row] * flat.size(1), flat.size(1)));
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
