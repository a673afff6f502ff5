#include "client/export/side_files.h"

#include <set>

#include "absl/strings/strip.h"
#include "common/formats/model_folder.h"
#include "common/spec/names.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Downloads the config and the companions of an input folder. A file in a subfolder is an input of
// its own, whose path continues the folder's.
absl::StatusOr<FolderContent> FetchCompanions(Connection& connection, const v1::Job& job,
                                              const std::string& source) {
  FolderContent files;
  for (const v1::InputFile& input : job.inputs()) {
    std::string_view name = input.member();
    if (input.path() != source) {
      name = input.path();
      if (!absl::ConsumePrefix(&name, (Path(source) / "").string()) ||
          !name.starts_with(kTemplateFolder))
        continue;
    }
    if (name != kConfigFile && !IsCompanion(name)) continue;
    std::string& content = files[std::string(name)];
    content.clear();
    v1::LocateFileRequest stored;
    stored.set_digest(input.digest());
    stored.set_team(job.team());
    RETURN_IF_ERROR(connection.Download(stored, [&](std::string_view bytes) {
      content += bytes;
      return absl::OkStatus();
    }));
  }
  return files;
}

bool BelongsToTokenizer(const FolderContent::value_type& file) {
  const std::string& name = file.first;
  return IsLoadedCompanion(name) && name != "generation_config.json" &&
         !name.ends_with("processor_config.json");
}

// Returns the files of the model's folder, with the tokenizer that the run trained with.
absl::StatusOr<FolderContent> FetchModelFiles(Connection& connection, const v1::Job& job,
                                              const v1::JobSpec& run,
                                              std::vector<std::string>& warnings) {
  const std::string& model = run.model().hugging_face();
  const std::string& tokenizer = run.data().tokenizer_folder();
  FolderContent files;
  if (AsRootPath(model)) {
    warnings.push_back(absl::StrCat("the export has no ", tokenizer.empty() ? "tokenizer or " : "",
                                    "generation config, as the model is in a data root; copy ",
                                    tokenizer.empty() ? "them" : "it", " from ", model));
  } else if (!model.empty()) {
    ASSIGN_OR_RETURN(files, FetchCompanions(connection, job, model));
  }
  if (run.data().tokenizer() == v1::Data::BYTES && files.contains("tokenizer.json")) {
    warnings.push_back(
        absl::StrCat("the export has the tokenizer of ", model, ", but the model ",
                     "was trained on bytes; give it the bytes of a text as its ids"));
  }
  if (tokenizer.empty()) return files;
  std::erase_if(files, BelongsToTokenizer);
  if (AsRootPath(tokenizer)) {
    warnings.push_back(absl::StrCat(
        "the export has no tokenizer, as that is in a data root; copy it from ", tokenizer));
    return files;
  }
  ASSIGN_OR_RETURN(FolderContent others, FetchCompanions(connection, job, tokenizer));
  std::erase_if(others, [](const auto& file) { return !BelongsToTokenizer(file); });
  files.merge(others);
  return files;
}

// Names the adapter's base in its config, unless PEFT would find other weights under that name.
void NameBase(const v1::Model& model, Json& adapter, std::vector<std::string>& warnings) {
  adapter["base_model_name_or_path"] = adapter["revision"] = nullptr;
  if (model.has_weights() || model.init() == v1::Model::RANDOM ||
      (!model.has_hugging_face() && !model.has_exported())) {
    warnings.push_back(absl::StrCat("the adapter fits only the job's initial weights, which are ",
                                    model.has_weights() ? "from model.weights" : "random",
                                    ", so its config names no base; --merge exports both"));
    return;
  }
  std::string_view name = model.hugging_face();
  const size_t at = absl::ConsumePrefix(&name, "hf://") ? name.find('@') : std::string_view::npos;
  if (at != std::string_view::npos) adapter["revision"] = name.substr(at + 1);
  if (!name.empty()) adapter["base_model_name_or_path"] = name.substr(0, at);
}

// A PEFT folder has no config.json, so whoever loads its base must repeat what the job has changed.
void WarnOfOtherConfig(const Json& trained, const std::string& base_text,
                       std::set<std::string> keys, std::vector<std::string>& warnings) {
  const Json base = ParseJsonObject(base_text).value_or(Json::object());
  keys.insert("id2label");
  Json changed = Json::object();
  for (const std::string& key : keys) {
    if (trained.contains(key) && trained[key] != base.value(key, Json()))
      changed[key] = trained[key];
  }
  if (changed.empty()) return;
  warnings.push_back(
      absl::StrCat("the job changed the base's config, which a PEFT folder does not ",
                   "record; export with --merge, or load the base with ", changed.dump()));
}

}  // namespace

absl::StatusOr<FolderContent> FilesBesideWeights(Connection& connection, const v1::Job& job,
                                                 const v1::JobSpec& run,
                                                 const v1::Checkpoint& checkpoint, bool is_adapter,
                                                 std::string_view dtype,
                                                 std::vector<std::string>& warnings) {
  ASSIGN_OR_RETURN(FolderContent files, FetchModelFiles(connection, job, run, warnings));
  if (!checkpoint.config_json().empty()) {
    ASSIGN_OR_RETURN(Json config, ParseJsonObject(checkpoint.config_json()));
    std::set<std::string> overridden;
    for (const auto& [key, value] : run.model().config().fields()) overridden.insert(key);
    // The job's inputs cannot be mended now, so a damaged one must not hold back the weights.
    const absl::Status repeated = RepeatOverrides(config, overridden, files, warnings);
    if (!repeated.ok()) {
      warnings.push_back(absl::StrCat("model.config has not reached every file of the export: ",
                                      repeated.message()));
    }
    if (is_adapter && files.contains(kConfigFile))
      WarnOfOtherConfig(config, files[kConfigFile], overridden, warnings);
    // Transformers 5 reads the first name, and 4 the second.
    if (!dtype.empty()) config["dtype"] = config["torch_dtype"] = dtype;
    files[kConfigFile] = config.dump(2) + "\n";
  }
  if (!is_adapter) return files;
  files.erase(kConfigFile);
  ASSIGN_OR_RETURN(Json adapter, ParseJsonObject(checkpoint.adapter().config_json()));
  NameBase(run.model(), adapter, warnings);
  if (!adapter["modules_to_save"].empty()) {
    warnings.push_back(
        absl::StrCat("some modules have trained in full, and Transformers' from_pretrained and ",
                     "pipeline may leave those out; load the adapter with PEFT, or export with "
                     "--merge"));
  }
  files[kAdapterFile] = adapter.dump(2) + "\n";
  return files;
}

}  // namespace lockstep
