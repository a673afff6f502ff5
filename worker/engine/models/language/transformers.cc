#include "worker/engine/models/language/transformers.h"

#include <map>

#include "common/spelling.h"
#include "common/status.h"
#include "google/protobuf/util/json_util.h"
#include "worker/engine/models/language/gpt2.h"
#include "worker/engine/models/language/llama.h"

namespace lockstep {
namespace {

const std::map<std::string, std::string> kClasses = {{"gpt2", "GPT2LMHeadModel"},
                                                     {"llama", "LlamaForCausalLM"},
                                                     {"mistral", "MistralForCausalLM"},
                                                     {"qwen2", "Qwen2ForCausalLM"},
                                                     {"qwen3", "Qwen3ForCausalLM"}};

absl::StatusOr<Json> ToJson(const google::protobuf::Struct& settings) {
  std::string text;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(settings, &text));
  return ParseJsonObject(text);
}

// A job's value must win over the other spellings of the same setting in the folder's config.
void Override(const Json& changes, Json& config) {
  for (const auto& [own, general] : {std::pair{"n_embd", "hidden_size"},
                                     {"n_head", "num_attention_heads"},
                                     {"n_layer", "num_hidden_layers"},
                                     {"n_positions", "max_position_embeddings"}}) {
    if (changes.contains(own)) config.erase(general);
  }
  if (changes.contains("num_hidden_layers") || changes.contains("use_sliding_window") ||
      changes.contains("max_window_layers")) {
    config.erase("layer_types");
  }
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!config.contains(key) || !config[key].is_object()) continue;
    const bool is_replaced =
        changes.contains("rope_parameters") || changes.contains("rope_scaling");
    if ((is_replaced || changes.contains("rope_theta")) && config[key].contains("rope_theta")) {
      config["rope_theta"] = config[key]["rope_theta"];
      config[key].erase("rope_theta");
    }
    if (is_replaced) config.erase(key);
  }
  config.update(changes);
}

absl::Status CheckAllUsed(const Json& given, const Settings& settings) {
  const std::vector<std::string> known(settings.known_keys().begin(), settings.known_keys().end());
  for (const auto& [key, value] : given.items()) {
    if (settings.known_keys().contains(key)) continue;
    return BadInput(key, " is not a setting of this model; did you mean ", Nearest(key, known),
                    "?");
  }
  return absl::OkStatus();
}

absl::StatusOr<Model> Build(Settings& settings, at::ScalarType dtype) {
  if (!settings.Has("model_type")) return BadInput("model_type is missing");
  const std::string family =
      settings.Get("model_type").is_string() ? settings.Get("model_type") : "";
  if (!kClasses.contains(family)) {
    settings.Fail("model_type",
                  "gpt2, llama, mistral, qwen2 and qwen3 are built in; export any "
                  "other model, and use model.exported");
  }
  settings.Require("quantization_config", nullptr);
  settings.Require("is_causal", true);
  RETURN_IF_ERROR(settings.status());
  ASSIGN_OR_RETURN(Model model, family == "gpt2" ? BuildGpt2(settings, dtype)
                                                 : BuildLlama(family, settings, dtype));
  // These reach only the export.
  for (const char* key : {"bos_token_id", "pad_token_id", "use_cache"}) settings.Has(key);
  const Json& ends = settings.Get("eos_token_id");
  const Json& end = ends.is_array() && !ends.empty() ? ends[0] : ends;
  if (end.is_number_integer()) model.end_token = end;

  Json config = settings.config();
  config["architectures"] = {kClasses.at(family)};
  // Transformers 5 reads the first name, and 4 the second.
  config["dtype"] = config["torch_dtype"] = dtype == at::kDouble ? "float64" : "float32";
  model.config_json = config.dump(2) + "\n";
  return model;
}

}  // namespace

absl::StatusOr<Model> BuildFromConfig(const v1::Model& spec, const Inputs& inputs,
                                      at::ScalarType dtype) {
  Json config;
  Json given = Json::object();
  std::string where;
  if (spec.has_hugging_face()) {
    ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.hugging_face(), "config.json"));
    ASSIGN_OR_RETURN(config, Within("model.hugging_face", file.ReadJson()));
    where = "model.hugging_face: " + file.name;
  } else {
    const std::string family = spec.has_llama() ? "llama" : "gpt2";
    where = "model." + family;
    ASSIGN_OR_RETURN(given, Within(where, ToJson(spec.has_llama() ? spec.llama() : spec.gpt2())));
    config = {{"model_type", family}};
    config.update(given);
  }
  ASSIGN_OR_RETURN(const Json changes, Within("model.config", ToJson(spec.config())));
  Override(changes, config);

  Settings settings(std::move(config));
  ASSIGN_OR_RETURN(Model model, Within(changes.empty() ? where : where + " with model.config",
                                       Build(settings, dtype)));
  RETURN_IF_ERROR(Within(where, CheckAllUsed(given, settings)));
  RETURN_IF_ERROR(Within("model.config", CheckAllUsed(changes, settings)));
  return model;
}

}  // namespace lockstep
