#include "worker/engine/data/table.h"

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "worker/engine/data/fit.h"
#include "worker/engine/data/prepared.h"
#include "worker/engine/files/npy.h"

namespace lockstep {
namespace {

using Arrays = std::map<std::string, Array>;

const Input* FindInput(const std::vector<Input>& wanted, std::string_view name) {
  const auto found = std::ranges::find(wanted, name, &Input::name);
  return found == wanted.end() ? nullptr : &*found;
}

// Divides tokens into samples of `length`, which are also their labels.
absl::StatusOr<Arrays> InSamples(Array tokens, int64_t length, const std::vector<Input>& wanted) {
  if (tokens.stored.elements() < length) {
    return BadInput(tokens.input.name, " has ", tokens.stored.elements(),
                    " tokens, fewer than one sample of sequence_length ", length);
  }
  tokens.stored.shape = {tokens.stored.elements() / length, length};
  Arrays arrays = {{"input_ids", tokens}};
  if (FindInput(wanted, "labels") != nullptr) arrays["labels"] = tokens;
  return arrays;
}

absl::StatusOr<Arrays> OpenLabelled(const TextSource& source, const Inputs& inputs,
                                    const TextWork& work, Table& table) {
  ASSIGN_OR_RETURN(const Prepared folder, Prepared::Open(source.spec.prepared(), inputs));
  RETURN_IF_ERROR(folder.CompareTokenizer(source, inputs, work, table.warnings));
  return folder.PaddedRows(source);
}

absl::StatusOr<Arrays> OpenTokens(TextSource source, const std::vector<Input>& wanted,
                                  const Inputs& inputs, const TextWork& work, Table& table) {
  ASSIGN_OR_RETURN(source.ids, AcceptedTokens(wanted));
  if (source.spec.has_prepared()) return OpenLabelled(source, inputs, work, table);
  Array tokens;
  if (source.spec.has_text()) {
    ASSIGN_OR_RETURN(tokens, TokensOfText(source, inputs, work));
  } else {
    ASSIGN_OR_RETURN(tokens, OpenNpy(inputs, source.spec.tokens()));
  }
  return InSamples(std::move(tokens), source.spec.sequence_length(), wanted);
}

absl::StatusOr<Arrays> OpenTensors(const v1::Data& spec, const Inputs& inputs) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.tensors()));
  return OpenSafetensors(file);
}

std::vector<std::string> NameFaults(const std::string& file, const Arrays& arrays,
                                    const std::vector<Input>& wanted) {
  std::vector<std::string> missing;
  for (const Input& input : wanted) {
    if (!input.is_optional && !arrays.contains(input.name)) missing.push_back(input.name);
  }
  std::vector<std::string> present;
  std::vector<std::string> surplus;
  for (const auto& [name, array] : arrays) {
    present.push_back(name);
    if (FindInput(wanted, name) == nullptr) surplus.push_back(name);
  }
  std::vector<std::string> faults;
  if (!missing.empty()) {
    faults.push_back(absl::StrCat(file, " has no ", BoundedList(missing), "; the model takes ",
                                  InputNames(wanted), ", and the file has ",
                                  present.empty() ? "no tensor" : BoundedList(present)));
  }
  if (!surplus.empty()) {
    const bool is_one = surplus.size() == 1;
    faults.push_back(absl::StrCat(file, is_one ? " has a tensor " : " has the tensors ",
                                  BoundedList(surplus), ", but the model takes ",
                                  InputNames(wanted), "; rename or remove ",
                                  is_one ? "it" : "them"));
  }
  return faults;
}

}  // namespace

std::string InputNames(const std::vector<Input>& wanted) {
  std::vector<std::string> names;
  for (const Input& input : wanted)
    names.push_back(input.name + (input.is_optional ? " (optional)" : ""));
  return BoundedList(names);
}

absl::StatusOr<Bounds> AcceptedTokens(const std::vector<Input>& wanted) {
  if (const Input* ids = FindInput(wanted, "input_ids")) return ids->elements;
  return BadInput("the model takes ", InputNames(wanted), ", not input_ids; give `tensors`");
}

absl::StatusOr<Table> OpenTable(TextSource source, const std::vector<Input>& wanted,
                                const Inputs& inputs, const TextWork& work) {
  const v1::Data spec = source.spec;
  Table table;
  ASSIGN_OR_RETURN(const Arrays arrays,
                   spec.has_tensors() ? OpenTensors(spec, inputs)
                                      : OpenTokens(std::move(source), wanted, inputs, work, table));
  table.faults =
      NameFaults(spec.has_tensors() ? spec.tensors() : "a file of tokens", arrays, wanted);
  const Input* first = nullptr;
  for (const Input& input : wanted) {
    if (!arrays.contains(input.name)) continue;
    const Array& array = arrays.at(input.name);
    const std::vector<int64_t>& shape = array.stored.shape;
    const std::string where = spec.has_tensors() || array.is_computed
                                  ? absl::StrCat(array.input.name, ": ", input.name)
                                  : array.input.name;
    const size_t faults_before = table.faults.size();
    if (shape.empty() || array.stored.elements() == 0) {
      table.faults.push_back(
          absl::StrCat(where, " has no rows, or empty ones: its shape is ", ShapeText(shape)));
      continue;
    }
    for (const std::string& fault : LayoutFaults(array.stored, input))
      table.faults.push_back(absl::StrCat(where, ": ", fault));
    if (first == nullptr) first = &input;
    const std::vector<int64_t>& first_shape = arrays.at(first->name).stored.shape;
    if (shape[0] != first_shape[0] || (input.has_first_shape && shape != first_shape)) {
      table.faults.push_back(absl::StrCat(where, " has the shape ", ShapeText(shape),
                                          ", which does not go with ", first->name, "'s ",
                                          ShapeText(first_shape)));
    }
    if (table.faults.size() == faults_before) table.arrays[input.name] = array;
    // The labels of a file of tokens are those same tokens, and would repeat their faults.
    if (!spec.has_tensors() && table.faults.size() > faults_before) break;
  }
  return table;
}

}  // namespace lockstep
