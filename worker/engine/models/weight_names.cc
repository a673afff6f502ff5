#include "worker/engine/models/weight_names.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

// PyTorch's wrappers keep the module that they wrap under one of these attributes.
bool IsWrapper(std::string_view part) {
  constexpr auto kWrappers = std::to_array<std::string_view>(
      {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"});
  return std::ranges::count(kWrappers, part) > 0;
}

// Returns a name without the parts in which two spellings of it may differ.
std::string BareName(std::string_view name, bool is_from_transformers) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  std::erase_if(parts, IsWrapper);
  if (is_from_transformers && !parts.empty() && (parts[0] == "model" || parts[0] == "transformer"))
    parts.erase(parts.begin());
  return absl::StrJoin(parts, ".");
}

// Returns the wrappers' prefix, such as "module._orig_mod.", under which `weights` has most of the
// `wanted` names. That settles the matter for a model that itself has a part named `module`.
std::string WrapperPrefix(const Weights& weights, const std::vector<std::string>& wanted) {
  std::set<std::string> prefixes = {""};
  for (const auto& [name, tensor] : weights) {
    std::string prefix;
    for (const std::string_view part : absl::StrSplit(name, '.')) {
      if (!IsWrapper(part)) break;
      prefixes.insert(prefix.append(part).append("."));
    }
  }
  return *std::ranges::max_element(prefixes, {}, [&](const std::string& prefix) {
    return std::ranges::count_if(
        wanted, [&](const std::string& name) { return weights.contains(prefix + name); });
  });
}

// Older files and the traces of scripts hold these buffers, which follow from the config.
bool IsDerived(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq") || name.ends_with("original_inv_freq");
}

}  // namespace

std::string WithoutWrappers(std::string_view name) {
  return BareName(name, /*is_from_transformers=*/false);
}

WeightNames MatchNames(const Weights& weights, const Model& model, bool all_buffers) {
  const bool is_from_transformers = !model.config_json.empty();
  const auto bare = [&](std::string_view name) { return BareName(name, is_from_transformers); };
  // All names of the model's tensors, and for each the index of its tensor.
  std::vector<std::string> wanted;
  std::vector<size_t> owners;
  std::map<std::string, int> wanted_by_bare_name;
  for (size_t index = 0; index < model.graph.state.size(); ++index) {
    const State& state = model.graph.state[index];
    if (!state.is_saved && !all_buffers) continue;
    wanted.push_back(state.name);
    wanted.insert(wanted.end(), state.aliases.begin(), state.aliases.end());
    owners.resize(wanted.size(), index);
  }
  for (const std::string& name : wanted) ++wanted_by_bare_name[bare(name)];
  std::multimap<std::string, std::string> given_by_bare_name;
  std::set<std::string> unused;
  for (const auto& [name, tensor] : weights) {
    given_by_bare_name.emplace(bare(name), name);
    if (!is_from_transformers || !IsDerived(bare(name))) unused.insert(name);
  }

  const std::string prefix = WrapperPrefix(weights, wanted);
  WeightNames names;
  names.of_state.resize(model.graph.state.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    std::string entry = prefix + wanted[i];
    if (!weights.contains(entry)) {
      // Another spelling counts only where it cannot be mistaken.
      const std::string key = bare(wanted[i]);
      if (wanted_by_bare_name[key] != 1 || given_by_bare_name.count(key) != 1) continue;
      entry = given_by_bare_name.find(key)->second;
    }
    unused.erase(entry);
    names.of_state[owners[i]].push_back(std::move(entry));
  }
  names.unused.assign(unused.begin(), unused.end());
  return names;
}

}  // namespace lockstep
