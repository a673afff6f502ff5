#include "worker/engine/tuning/peft.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/formats/model_folder.h"
#include "common/status.h"
#include "worker/engine/models/settings.h"

namespace lockstep {
namespace {

// Refuses each setting that is on and that changes what an adapter computes. PEFT gains such
// settings with every release, so this lists the ones that are harmless.
void RefuseVariants(Settings& settings) {
  static const std::set<std::string_view> kHarmless = {
      "auto_mapping",        "base_model_name_or_path",
      "ensure_weight_tying", "eva_config",
      "exclude_modules",     "fan_in_fan_out",
      "inference_mode",      "layers_pattern",
      "layers_to_transform", "megatron_core",
      "modules_to_save",     "peft_version",
      "qalora_group_size",   "revision",
      "target_modules",      "task_type"};
  settings.Require("peft_type", "LORA");
  settings.Require("bias", "none");
  // The other ways to initialise an adapter change the base model's weights too.
  if (settings.Get("init_lora_weights").is_string())
    settings.Choice("init_lora_weights", {"gaussian", "eva", "orthogonal"});
  const Json config = settings.config();
  for (const auto& [key, value] : config.items()) {
    if (value.empty() || value == false || kHarmless.contains(key) ||
        settings.known_keys().contains(key))
      continue;
    settings.Fail(key, "this release implements only plain LoRA; merge that adapter with PEFT");
  }
}

// PEFT takes a name for any module whose path ends in it. Returns the last part of a layer's path
// if that selects only layers of the adapter, and otherwise the whole path.
std::set<std::string> TargetNames(const Adapter& adapter, const Graph& graph) {
  std::set<std::string_view> adapted;
  for (const Adapter::Layer& layer : adapter.layers) adapted.insert(layer.module);
  std::set<std::string_view> ambiguous;
  const auto last_part = [](std::string_view path) { return path.substr(path.rfind('.') + 1); };
  const auto note = [&](std::string_view name) {
    for (size_t end = name.find('.'); end != std::string::npos; end = name.find('.', end + 1)) {
      if (!adapted.contains(name.substr(0, end))) ambiguous.insert(last_part(name.substr(0, end)));
    }
  };
  for (const State& state : graph.state) {
    note(state.name);
    std::ranges::for_each(state.aliases, note);
  }
  // PEFT takes a name such as up_proj for the stacks of experts too.
  const bool has_experts = FindNode(graph, OperatorTraits::Kind::kExperts) != nullptr;
  std::set<std::string> names;
  for (const std::string_view path : adapted)
    names.emplace(has_experts || ambiguous.contains(last_part(path)) ? path : last_part(path));
  return names;
}

Json TaskType(const Model& model) {
  if (model.config_json.empty()) return nullptr;
  if (!model.transformers_class || model.predicts_next_token()) return "CAUSAL_LM";
  return model.transformers_class->task == "SEQUENCE_CLASSIFICATION" ? Json("SEQ_CLS") : Json();
}

}  // namespace

absl::StatusOr<LoraSettings> ReadLoraSettings(const v1::Model::Lora& spec, const Inputs& inputs) {
  LoraSettings lora = {.spec = spec, .initial = {}};
  if (!spec.has_from()) return lora;
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.from(), kAdapterFile));
  ASSIGN_OR_RETURN(Json config, file.ReadJson());
  Settings settings(std::move(config));
  lora.spec.set_rank(static_cast<int>(settings.Integer("r", 8)));
  lora.spec.set_alpha(settings.Number("lora_alpha", 8));
  const double dropout = settings.Number("lora_dropout", 0, 0, 1);
  if (!spec.has_dropout()) lora.spec.set_dropout(dropout);
  lora.is_rank_stabilised = settings.Flag("use_rslora", false);
  if (spec.has_rank() && spec.rank() != lora.spec.rank())
    settings.Fail("r", "model.lora.rank differs; remove that");
  if (spec.has_alpha() && spec.alpha() != lora.spec.alpha())
    settings.Fail("lora_alpha", "model.lora.alpha differs; remove that");
  RefuseVariants(settings);
  RETURN_IF_ERROR(Within(file.name, settings.status()));

  ASSIGN_OR_RETURN(const Weights stored, OpenWeightsFile(inputs, spec.from(), kAdapterWeightsFile));
  for (const auto& [name, tensor] : stored)
    lora.initial[std::string(absl::StripPrefix(name, kPeftPrefix))] = tensor;
  return lora;
}

std::string PeftConfig(const LoraSettings& settings, const Adapter& adapter,
                       const std::set<std::string>& trained, const Model& model) {
  const double alpha = settings.spec.alpha();
  const Json config = {
      {"peft_type", "LORA"},
      {"task_type", TaskType(model)},
      {"r", settings.spec.rank()},
      // Some readers of the file take only a whole number, where one will do.
      {"lora_alpha",
       alpha == std::floor(alpha) && alpha < 1e9 ? Json(static_cast<int64_t>(alpha)) : Json(alpha)},
      {"lora_dropout", settings.spec.dropout()},
      {"use_rslora", settings.is_rank_stabilised},
      {"target_modules", TargetNames(adapter, model.graph)},
      {"modules_to_save", trained.empty() ? Json() : Json(trained)},
      {"fan_in_fan_out", std::ranges::any_of(adapter.layers, &Adapter::Layer::is_transposed)},
      {"bias", "none"},
      {"inference_mode", true}};
  return config.dump(2) + "\n";
}

}  // namespace lockstep
