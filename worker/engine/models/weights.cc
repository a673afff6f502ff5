#include "worker/engine/models/weights.h"

#include "absl/strings/strip.h"
#include "common/formats/manifest.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::StatusOr<Weights> OpenFile(const Inputs& inputs, const std::string& path,
                                 const std::string& member) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(path, member));
  ASSIGN_OR_RETURN(const auto arrays, OpenSafetensors(file));
  Weights weights;
  for (const auto& [name, array] : arrays)
    weights[name] = {file.name, array.stored, std::bind_front(&Array::Read, array)};
  return weights;
}

absl::StatusOr<Weights> OpenShards(const Inputs& inputs, const std::string& folder) {
  ASSIGN_OR_RETURN(const InputFile index_file, inputs.Open(folder, kIndexFile));
  ASSIGN_OR_RETURN(Json index, index_file.ReadJson());
  if (!index["weight_map"].is_object()) return BadInput(index_file.name, " has no weight_map");
  std::map<std::string, Weights> shards;
  Weights weights;
  for (const auto& [name, entry] : index["weight_map"].items()) {
    if (!entry.is_string()) return BadInput(index_file.name, " gives no file for ", name);
    const std::string member = entry;
    if (!shards.contains(member)) {
      ASSIGN_OR_RETURN(shards[member], OpenFile(inputs, folder, member));
    }
    if (!shards[member].contains(name)) {
      return BadInput(index_file.name, " puts ", name, " in ", member, ", which lacks it");
    }
    weights[name] = shards[member][name];
  }
  return weights;
}

// Older files hold these buffers, which follow from the config.
bool IsDerived(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

// Takes all entries for the state out of `weights`, and returns that of its first name.
std::optional<SavedTensor> Take(Weights& weights, const State& state, bool is_from_transformers) {
  std::vector<std::string> names = {state.name};
  for (const std::string_view prefix : {"model.", "transformer."}) {
    if (is_from_transformers && state.name.starts_with(prefix)) {
      names.emplace_back(absl::StripPrefix(state.name, prefix));
    }
  }
  names.insert(names.end(), state.aliases.begin(), state.aliases.end());
  std::optional<SavedTensor> first;
  for (const std::string& name : names) {
    auto entry = weights.extract(name);
    if (entry && !first) first = std::move(entry.mapped());
  }
  return first;
}

absl::Status CheckFit(const SavedTensor& array, const State& state) {
  const std::string where = absl::StrCat(array.file, ": ", state.name);
  if (array.stored.shape != state.shape) {
    return BadInput(where, " has the shape ", ShapeText(array.stored.shape),
                    ", but the model's is ", ShapeText(state.shape));
  }
  ASSIGN_OR_RETURN(const at::ScalarType type, Within(where, ScalarTypeOf(array.stored.dtype)));
  if (c10::isFloatingType(type) != c10::isFloatingType(state.dtype)) {
    return BadInput(where, " has the dtype ", array.stored.dtype, ", but the model's is ",
                    c10::toString(state.dtype));
  }
  return absl::OkStatus();
}

}  // namespace

bool HasWeights(const Inputs& inputs, const std::string& folder) {
  return inputs.Has(folder, kWholeFile) || inputs.Has(folder, kIndexFile);
}

absl::StatusOr<Weights> OpenWeights(const Inputs& inputs, const std::string& path) {
  if (inputs.Has(path, kManifestFile) && inputs.Has(path, ShardFile(0)))
    return OpenSharded(inputs, path);
  if (inputs.Has(path, kIndexFile) && !inputs.Has(path, kWholeFile))
    return OpenShards(inputs, path);
  return OpenFile(inputs, path, inputs.Has(path, "") ? "" : kWholeFile);
}

absl::StatusOr<Unmatched> UseWeights(Weights weights, const std::vector<bool>& leave,
                                     bool all_buffers, Model& model) {
  const bool is_from_transformers = !model.config_json.empty();
  Unmatched unmatched;
  for (int index = 0; index < std::ssize(model.graph.state); ++index) {
    const State& state = model.graph.state[index];
    if (!state.is_saved && !(all_buffers && weights.contains(state.name))) continue;
    const std::optional<SavedTensor> array = Take(weights, state, is_from_transformers);
    if (leave[index]) continue;
    if (!array) {
      unmatched.missing.push_back(index);
      continue;
    }
    RETURN_IF_ERROR(CheckFit(*array, state));
    model.initial[index] = array->read;
  }
  for (const auto& [name, array] : weights) {
    if (!is_from_transformers || !IsDerived(name)) unmatched.unused.push_back(name);
  }
  return unmatched;
}

}  // namespace lockstep
