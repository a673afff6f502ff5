#include "worker/engine/models/language/overrides.h"

#include <array>

#include "common/status.h"

namespace lockstep {
namespace {

// GPT-2's own names of its sizes, each with the general name that Transformers also takes.
constexpr auto kGpt2Spellings = std::to_array<std::pair<const char*, const char*>>(
    {{"n_embd", "hidden_size"},
     {"n_head", "num_attention_heads"},
     {"n_layer", "num_hidden_layers"},
     {"n_positions", "max_position_embeddings"}});

// Keeps the folder's layer_types in step with the job's changes. The list is removed only where
// the other settings give it back, or where the job changes those.
void AdjustLayerTypes(const Json& changes, Json& config) {
  if (changes.contains("use_sliding_window") || changes.contains("max_window_layers"))
    config.erase("layer_types");
  if (!changes.contains("num_hidden_layers") || !config.value("layer_types", Json()).is_array())
    return;
  Json& types = config["layer_types"];
  const Json& layers = changes["num_hidden_layers"];
  if (layers.is_number_unsigned() && layers.get<size_t>() <= types.size()) {
    types.erase(types.begin() + layers.get<int>(), types.end());
    return;
  }
  const bool slides = config.value("use_sliding_window", Json()) == true &&
                      !config.value("sliding_window", Json(1)).is_null();
  const Json full_layers = config.value("max_window_layers", Json(28));
  for (size_t layer = 0; layer < types.size(); ++layer) {
    if ((types[layer] != "full_attention") != (slides && full_layers <= layer)) return;
  }
  config.erase("layer_types");
}

}  // namespace

absl::Status CheckOneSpelling(const Json& given) {
  const auto refuse = [](std::string_view one, std::string_view other) {
    return BadInput(one, " and ", other, " are one setting with two values; give only one of them");
  };
  for (const auto& [own, general] : kGpt2Spellings) {
    if (given.contains(own) && given.value(general, given[own]) != given[own])
      return refuse(own, general);
  }
  const Json scaling = given.value("rope_scaling", Json());
  const Json parameters = given.value("rope_parameters", Json());
  if (!scaling.empty() && !parameters.empty() && scaling != parameters)
    return refuse("rope_scaling", "rope_parameters");
  const Json& rope = scaling.empty() ? parameters : scaling;
  for (const std::string key : {"rope_theta", "original_max_position_embeddings"}) {
    if (rope.contains(key) && given.value(key, rope[key]) != rope[key])
      return refuse(key, (scaling.empty() ? "rope_parameters." : "rope_scaling.") + key);
  }
  return absl::OkStatus();
}

void ApplyOverrides(const Json& changes, Json& config) {
  for (const auto& [own, general] : kGpt2Spellings) {
    if (config.value("model_type", Json()) != "gpt2") break;
    if (!changes.contains(own) && !changes.contains(general)) continue;
    const Json& value = changes[changes.contains(own) ? own : general];
    config[own] = value;
    if (config.contains(general)) config[general] = value;
    if (own == std::string_view("n_positions") && config.contains("n_ctx")) config["n_ctx"] = value;
  }
  AdjustLayerTypes(changes, config);
  constexpr const char* kLength = "original_max_position_embeddings";
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!config.contains(key) || !config[key].is_object()) continue;
    const bool is_replaced =
        changes.contains("rope_parameters") || changes.contains("rope_scaling");
    if ((is_replaced || changes.contains("rope_theta")) && config[key].contains("rope_theta")) {
      config["rope_theta"] = config[key]["rope_theta"];
      config[key].erase("rope_theta");
    }
    if (changes.contains(kLength) && config[key].contains(kLength))
      config[key][kLength] = changes[kLength];
    if (is_replaced) config.erase(key);
  }
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    for (const char* inner : {"rope_theta", kLength}) {
      if (changes.contains(key) && changes[key].contains(inner)) config.erase(inner);
    }
  }
  config.update(changes);
}

}  // namespace lockstep
