// Which files of a Hugging Face folder travel with a job.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

inline constexpr char kConfigFile[] = "config.json";
// With this file in a folder, Transformers applies a PEFT adapter to the folder's weights.
inline constexpr char kAdapterFile[] = "adapter_config.json";
inline constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";
// The subfolder that holds a tokenizer's chat templates other than the default one.
inline constexpr char kTemplateFolder[] = "additional_chat_templates";
// An export appends this to the name of an earlier model's file. Such a file is no companion.
inline constexpr char kStaleSuffix[] = ".stale";

// Maps each `model_type` that is built in to the class of Transformers that it implements.
inline const std::map<std::string, std::string> kBuiltInClasses = {
    {"gpt2", "GPT2LMHeadModel"},
    {"llama", "LlamaForCausalLM"},
    {"mistral", "MistralForCausalLM"},
    {"qwen2", "Qwen2ForCausalLM"},
    {"qwen3", "Qwen3ForCausalLM"}};

// Returns the names of config.json, of the companion files beside it and, if `with_weights`, of the
// files that ListWeights returns for a folder that is no sharded export.
absl::StatusOr<std::vector<std::string>> ListModelFolder(const Path& folder, bool with_weights);

// Returns the names of the companion files in a folder that holds a tokenizer.
absl::StatusOr<std::vector<std::string>> ListTokenizerFolder(const Path& folder);

// The names of the safetensors weights in a folder, and of their index or manifest. An adapter's
// config is listed too, so that the engine can refuse it.
absl::StatusOr<std::vector<std::string>> ListWeights(const Path& folder);

// The names of the files of single steps in a script's trace.
absl::StatusOr<std::vector<std::string>> ListFilesOfSteps(const Path& folder);

// Returns the companion files in the folder's kTemplateFolder, as paths from `folder`.
std::vector<std::string> ListChatTemplates(const Path& folder);

// Whether a file is a companion, which goes from a model's folder into its exports. `name` is its
// path within the folder. A companion is a file of the tokenizer or of a processor, the generation
// settings, a chat template or a licence.
bool IsCompanion(std::string_view name);
// Whether a file is a companion that Transformers loads, as all but the licences are.
bool IsLoadedCompanion(std::string_view name);

// Whether the folder holds a sharded export. It looks for a shard as well as the manifest, because
// other programs also write files named checkpoint.json.
bool IsShardedExport(const Path& folder);

}  // namespace lockstep
