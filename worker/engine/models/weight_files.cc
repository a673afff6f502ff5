#include "worker/engine/models/weight_files.h"

#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

// The file of each tensor, by the tensor's name.
using WeightMap = std::map<std::string, std::string>;

absl::StatusOr<WeightMap> ReadWeightMap(const Inputs& inputs, const std::string& folder) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(folder, kIndexFile));
  ASSIGN_OR_RETURN(Json index, file.ReadJson());
  if (!index["weight_map"].is_object()) return BadInput(file.name, " has no weight_map");
  WeightMap map;
  for (const auto& [name, entry] : index["weight_map"].items()) {
    if (!entry.is_string()) return BadInput(file.name, " gives no file for ", name);
    map[name] = entry;
  }
  return map;
}

absl::StatusOr<Weights> OpenShards(const Inputs& inputs, const std::string& folder) {
  ASSIGN_OR_RETURN(const WeightMap map, ReadWeightMap(inputs, folder));
  std::map<std::string, std::vector<std::string>> listed;
  for (const auto& [name, member] : map) listed[member].push_back(name);
  Weights weights;
  std::vector<std::string> faults;
  for (const auto& [member, names] : listed) {
    absl::StatusOr<Weights> shard = OpenWeightsFile(inputs, folder, member);
    if (!shard.ok()) {
      faults.emplace_back(shard.status().message());
      continue;
    }
    for (const std::string& name : names) {
      if (!weights.insert(shard->extract(name)).inserted)
        faults.push_back(absl::StrCat("the index puts ", name, " in ", member, ", which lacks it"));
    }
    for (const auto& [name, tensor] : *shard) {
      faults.push_back(absl::StrCat(member, " has ", name, ", which the index ",
                                    map.contains(name) ? "puts in " + map.at(name) : "leaves out"));
    }
  }
  if (faults.empty()) return weights;
  return BadInput(folder, "/", kIndexFile, " and its files do not agree; save or copy the model ",
                  "again:\n  ", BoundedList(faults, "\n  "));
}

// Whether the folder has an index that leads to other weights than those of model.safetensors.
bool HasOtherIndex(const Inputs& inputs, const std::string& folder) {
  return std::ranges::any_of(ReadWeightMap(inputs, folder).value_or(WeightMap()),
                             [](const auto& entry) { return entry.second != kWholeFile; });
}

}  // namespace

absl::StatusOr<Weights> OpenWeightsFile(const Inputs& inputs, const std::string& path,
                                        const std::string& member) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(path, member));
  ASSIGN_OR_RETURN(const auto arrays, OpenSafetensors(file));
  Weights weights;
  for (const auto& [name, array] : arrays)
    weights[name] = {file.name,
                     array.stored,
                     std::bind_front(&Array::Read, array),
                     nullptr,
                     {{path, member, array.stored}}};
  return weights;
}

bool HasWeights(const Inputs& inputs, const std::string& folder) {
  return inputs.Has(folder, kWholeFile) || inputs.Has(folder, kIndexFile);
}

absl::StatusOr<Weights> OpenWeights(const Inputs& inputs, const std::string& path,
                                    std::vector<std::string>& warnings) {
  if (inputs.Has(path, "")) return OpenWeightsFile(inputs, path, "");
  if (inputs.Has(path, kAdapterFile)) {
    return BadInput(path, " has ", kAdapterFile, ", and Lockstep would leave that PEFT adapter ",
                    "out; move it to a folder of its own, and give that as model.lora.from");
  }
  const auto warn = [&](std::string_view used, std::string_view other) {
    warnings.push_back(absl::StrCat(path, " has both ", used, " and ", other,
                                    ", and only the first is used; remove the stale one"));
  };
  if (inputs.Has(path, kManifestFile) && inputs.Has(path, ShardFile(0))) {
    if (HasWeights(inputs, path)) warn("a sharded export", "whole weights");
    return OpenSharded(inputs, path);
  }
  if (inputs.Has(path, kIndexFile) && !inputs.Has(path, kWholeFile))
    return OpenShards(inputs, path);
  if (HasOtherIndex(inputs, path)) warn(kWholeFile, kIndexFile);
  return OpenWeightsFile(inputs, path, kWholeFile);
}

}  // namespace lockstep
