#include "worker/engine/models/language/transformers.h"

#include <algorithm>
#include <functional>
#include <set>

#include "absl/strings/ascii.h"
#include "common/formats/model_folder.h"
#include "common/spelling.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/util/json_util.h"
#include "worker/engine/models/language/gpt2.h"
#include "worker/engine/models/language/llama.h"
#include "worker/engine/models/language/overrides.h"

namespace lockstep {
namespace {

constexpr std::string_view kNeedsGraph =
    "Any other needs model.graph, which the client makes if it can read the folder. For a folder "
    "in a data root, run `lockstep prepare` on a copy of it";

// Whether a key of a folder's config is known to have no bearing on training. Such keys describe
// the file, generation, other heads or how a run is executed. They reach the export unchanged.
bool IsInert(std::string_view key, const Json& value) {
  static const std::set<std::string_view> kInert = {"architectures",
                                                    "attn_implementation",
                                                    "chunk_size_feed_forward",
                                                    "dtype",
                                                    "finetuning_task",
                                                    "gradient_checkpointing",
                                                    "id2label",
                                                    "is_decoder",
                                                    "is_llama_config",
                                                    "label2id",
                                                    "n_ctx",
                                                    "name_or_path",
                                                    "num_labels",
                                                    "output_attentions",
                                                    "output_hidden_states",
                                                    "output_past",
                                                    "pretraining_tp",
                                                    "problem_type",
                                                    "return_dict",
                                                    "task_specific_params",
                                                    "tokenizer_class",
                                                    "torch_dtype",
                                                    "transformers.js_config",
                                                    "do_sample",
                                                    "max_length",
                                                    "min_length",
                                                    "num_beams",
                                                    "repetition_penalty",
                                                    "temperature",
                                                    "top_k",
                                                    "top_p"};
  static const std::set<std::string_view> kInertIfOff = {"is_encoder_decoder", "rope_interleaved",
                                                         "use_mrope"};
  return value.is_null() || kInert.contains(key) || (value == false && kInertIfOff.contains(key)) ||
         key.starts_with('_') || key.starts_with("summary_") || key.ends_with("_version");
}

absl::StatusOr<Json> ToJson(const google::protobuf::Struct& settings) {
  std::string text;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(settings, &text));
  return ParseJsonObject(text);
}

// Fails each key that the job gives and that the model did not read.
void CheckAllUsed(const Json& given, Settings& settings) {
  const std::vector<std::string> known(settings.known_keys().begin(), settings.known_keys().end());
  for (const auto& [key, value] : given.items()) {
    if (std::ranges::binary_search(known, key)) continue;
    std::string advice = absl::StrCat("did you mean ", Nearest(key, known), "?");
    if (IsInert(key, Json(true))) advice = "remove it";
    if (key.ends_with("dtype")) advice = "give the job a `precision`, and the export a --dtype";
    settings.Fail(key, "it is not a setting of this model; " + advice);
  }
}

// Warns of what the folder's config asks for and neither Transformers' class nor Lockstep does.
void WarnOfUnread(const std::string& name, const Settings& settings, Model& model) {
  const Json& config = settings.config();
  const std::string& built = kBuiltInClasses.at(config["model_type"]);
  std::vector<std::string> unread;
  for (const auto& [key, value] : config.items()) {
    if (!settings.known_keys().contains(key) && !IsInert(key, value)) unread.push_back(key);
  }
  if (!unread.empty()) {
    model.warnings.push_back(absl::StrCat(name, " has ", BoundedList(unread), ", which ", built,
                                          " ignores, in Transformers as here"));
  }
  const Json classes = config.value("architectures", Json());
  if (classes.is_array() && !classes.empty() && classes[0] != built) {
    model.warnings.push_back(
        absl::StrCat(name, " describes a ", classes[0].dump(), ", but the job trains a ", built));
  }
}

// Checks the settings that all families share, and returns the token that ends a document.
std::optional<int64_t> ReadCommonSettings(Settings& settings) {
  // Each of these would make Transformers build another model, or read other files.
  settings.Require("quantization_config", nullptr);
  for (const char* key : {"per_layer_config", "configuration_files", "transformers_weights"}) {
    if (!settings.Get(key).empty()) settings.Fail(key, "this release does not implement it");
  }
  if (!settings.Flag("is_causal", true)) settings.Require("is_causal", true);
  // These three reach only the export, except that a Llama's embedding reads pad_token_id too.
  settings.Has("use_cache");
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (settings.Has(key)) settings.Integer(key, 0, -(1 << 24));
  }
  const Json& given = settings.Get("eos_token_id");
  if (given.empty()) return std::nullopt;
  const Json ends = given.is_array() ? given : Json::array({given});
  if (std::all_of(ends.begin(), ends.end(), std::mem_fn(&Json::is_number_integer)))
    return ends[0].get<int64_t>();
  settings.Fail("eos_token_id", "it must be a token's id, or a list of ids");
  return std::nullopt;
}

// `given` holds the keys that the job wrote.
absl::StatusOr<Model> Build(Settings& settings, const Json& given, at::ScalarType dtype) {
  if (!settings.Has("model_type")) return BadInput("model_type is missing");
  const std::string family =
      settings.Get("model_type").is_string() ? settings.Get("model_type") : "";
  if (!kBuiltInClasses.contains(family)) {
    settings.Fail(
        "model_type",
        absl::StrCat("only gpt2, llama, mistral, qwen2 and qwen3 are built in. ", kNeedsGraph));
    return settings.status();
  }
  const std::optional<int64_t> end_token = ReadCommonSettings(settings);
  absl::StatusOr<Model> built =
      family == "gpt2" ? BuildGpt2(settings, dtype) : BuildLlama(family, settings, dtype);
  CheckAllUsed(given, settings);
  RETURN_IF_ERROR(settings.status());
  ASSIGN_OR_RETURN(Model model, std::move(built));
  model.end_token = end_token;
  if (family.starts_with("qwen") && !given.value("sliding_window", Json()).is_null() &&
      !settings.Flag("use_sliding_window", false))
    model.warnings.emplace_back("sliding_window has no effect without use_sliding_window");

  Json config = settings.config();
  config["architectures"] = {kBuiltInClasses.at(family)};
  // The export holds the built-in model, and none of the code that this key points to.
  config.erase("auto_map");
  // Transformers 5 reads the first name, and 4 the second.
  config["dtype"] = config["torch_dtype"] = dtype == at::kDouble ? "float64" : "float32";
  model.config_json = config.dump(2) + "\n";
  return model;
}

}  // namespace

absl::Status CheckClassFitsJob(const v1::Model& spec, const Inputs& inputs, const Model& model) {
  if (!model.transformers_class) return BadInput("it is no graph that `lockstep prepare` wrote");
  const TransformersClass& made = *model.transformers_class;
  ASSIGN_OR_RETURN(const InputFile config, inputs.Open(spec.hugging_face(), kConfigFile));
  ASSIGN_OR_RETURN(const std::string digest, config.Digest());
  if (digest != made.config_digest)
    return BadInput("it was made for another ", config.name, "; run `lockstep prepare` again");
  ASSIGN_OR_RETURN(const Json overrides, ToJson(spec.config()));
  const bool is_same_task = !spec.task() || v1::Model::Task_Name(spec.task()) == made.task;
  if (is_same_task && ParseJsonObject(made.overrides).value_or(Json()) == overrides)
    return absl::OkStatus();
  return BadInput("it was made for the task ", absl::AsciiStrToLower(made.task),
                  " and the model.config ", made.overrides.substr(0, 500),
                  "; give the job those, or run `lockstep prepare` again");
}

absl::StatusOr<Model> BuildFromConfig(const v1::Model& spec, const Inputs& inputs,
                                      at::ScalarType dtype) {
  Json config;
  Json given = Json::object();
  std::string where;
  if (spec.task() > v1::Model::CAUSAL_LM || spec.implementation() == v1::Model::TRANSFORMERS)
    return BadInput("model: no built-in model fits its task and implementation. ", kNeedsGraph);
  if (spec.has_hugging_face()) {
    ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.hugging_face(), kConfigFile));
    ASSIGN_OR_RETURN(config, Within("model.hugging_face", file.ReadJson()));
    where = "model.hugging_face: " + file.name;
  } else {
    const std::string family = spec.has_llama() ? "llama" : "gpt2";
    where = "model." + family;
    ASSIGN_OR_RETURN(given, Within(where, ToJson(spec.has_llama() ? spec.llama() : spec.gpt2())));
    RETURN_IF_ERROR(Within(where, CheckOneSpelling(given)));
    config = {{"model_type", family}};
    config.update(given);
  }
  ASSIGN_OR_RETURN(const Json changes, Within("model.config", ToJson(spec.config())));
  RETURN_IF_ERROR(Within("model.config", CheckOneSpelling(changes)));
  ApplyOverrides(changes, config);
  given.update(changes);

  Settings settings(std::move(config));
  absl::StatusOr<Model> built = Build(settings, given, dtype);
  if (!built.ok() && spec.has_hugging_face() && !settings.HasFailed("model_type")) {
    built = BadInput(built.status().message(), ". If the built-in model lacks a feature, give ",
                     "`implementation: transformers`");
  }
  ASSIGN_OR_RETURN(Model model, Within(changes.empty() ? where : where + " with model.config",
                                       std::move(built)));
  WarnOfUnread(where, settings, model);
  return model;
}

}  // namespace lockstep
