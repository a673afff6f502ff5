#include "worker/engine/archive/notes.h"

#include <algorithm>

#include "common/formats/safetensors.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int kNewestNotesVersion = 2;

std::optional<InitialValue> ReadInitialValue(const Json& record) {
  const std::string kind = record.value("kind", "");
  if (kind == "constant") return record.at("value").get<double>();
  if (kind == "uniform")
    return Distribution{Distribution::kUniform, record.at("low"), record.at("high")};
  if (kind != "normal") return std::nullopt;
  if (record.at("mean") != 0)
    return Distribution{Distribution::kNormal, record.at("mean"), record.at("deviation")};
  return RandomNormal{record.at("deviation"), record.value("zeros_begin", int64_t{0}),
                      record.value("zeros_end", int64_t{0}), record.value("bound", 0.0)};
}

std::optional<int64_t> OptionalInteger(const Json& number) {
  return number.is_null() ? std::nullopt : std::optional(number.get<int64_t>());
}

absl::StatusOr<std::vector<FileTensor>> ReadFileTensors(const Json& records, const Graph& graph) {
  std::map<std::string, int64_t> sizes;
  for (const State& state : graph.state) sizes[state.name] = state.is_saved ? state.elements() : 0;
  std::vector<FileTensor> tensors;
  for (const auto& [name, record] : records.items()) {
    FileTensor& tensor = tensors.emplace_back(FileTensor{name, record.at("shape"), {}});
    ASSIGN_OR_RETURN(int64_t left, CheckedBytes({.dtype = "U8", .shape = tensor.shape}));
    for (const Json& fields : record.at("spans")) {
      const FileTensor::Span span = {fields.at(0), fields.at(1), fields.at(2)};
      if (span.offset < 0 || span.length < 1 || span.length > left ||
          span.length > sizes[span.tensor] - span.offset)
        return BadInput("its notes on ", name, " are damaged");
      left -= span.length;
      tensor.spans.push_back(span);
    }
    if (left != 0) return BadInput("its notes on ", name, " are damaged");
  }
  return tensors;
}

// Gives the inputs of a text model the rules that those of a built-in language model have.
void DescribeTextInputs(const Json& notes, std::vector<Input>& inputs) {
  if (inputs[0].name != "input_ids") return;
  Bounds& lengths = inputs[0].shape.at(1);
  lengths = {
      std::max<int64_t>(lengths.least, notes.at("lengths").at(0)),
      std::min(lengths.most, OptionalInteger(notes["lengths"].at(1)).value_or(lengths.most))};
  inputs[0].elements = {0, notes.at("vocabulary").get<int64_t>() - 1};
  for (Input& input : inputs) {
    input.has_first_shape = input.shape.size() == 2;
    if (input.name == "position_ids") input.elements = {0, lengths.most - 1};
    if (input.name != "attention_mask") continue;
    input.elements = {0, 1};
    input.is_optional = input.is_ones_if_absent = true;
  }
}

absl::Status DescribeClass(const Json& notes, at::ScalarType dtype, Model& model) {
  TransformersClass& made = model.transformers_class.emplace();
  made.task = notes.at("task");
  made.overrides = notes.at("overrides").dump();
  made.config_digest = notes.at("config_sha256");
  notes.at("labels").get_to(made.labels);
  made.pad_token = OptionalInteger(notes.at("pad_token"));
  notes.at("fresh").get_to(made.fresh);
  notes.at("unused").get_to(made.unused);
  ASSIGN_OR_RETURN(made.file_tensors, ReadFileTensors(notes.at("file_tensors"), model.graph));
  // Transformers 5 reads the first name, and 4 the second.
  Json config = notes.at("config");
  config["dtype"] = config["torch_dtype"] = dtype == at::kDouble ? "float64" : "float32";
  model.config_json = config.dump(2) + "\n";
  model.end_token = OptionalInteger(notes.at("end_token"));
  const Json& plan = notes.at("tensor_plan");
  model.tensor_plan = {.column = plan.at("column"), .row = plan.at("row"), .is_from_config = true};
  notes.at("warnings").get_to(model.warnings);
  DescribeTextInputs(notes, model.graph.inputs);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExportNotes> ExportNotes::Read(const Zip& zip) {
  const std::string entry = "extra/lockstep.json";
  ExportNotes read;
  if (!zip.Has(entry)) return read;
  ASSIGN_OR_RETURN(read.notes_, zip.ReadJson(entry));
  const Json& version = read.notes_.at("version");
  if (version.is_number_integer() && version >= 1 && version <= kNewestNotesVersion) return read;
  return BadInput("its notes have version ", version.dump(), ", not 1 to ", kNewestNotesVersion,
                  "; export it with this release of the Python package");
}

std::optional<AbsentTensor> ExportNotes::FindAbsent(const std::string& name) const {
  if (!notes_.contains("absent") || !notes_["absent"].contains(name)) return std::nullopt;
  const Json& record = notes_["absent"][name];
  return AbsentTensor{record.at("first_name"), ReadInitialValue(record)};
}

absl::Status ExportNotes::Describe(at::ScalarType dtype, Model& model) const {
  model.eval_difference = notes_.value("eval_difference", "");
  model.eval_ignores_draws = notes_.value("eval_ignores_draws", false);
  if (!notes_.contains("transformers")) return absl::OkStatus();
  return DescribeClass(notes_["transformers"], dtype, model);
}

}  // namespace lockstep
