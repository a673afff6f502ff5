#include "client/job/preparation.h"

#include <algorithm>
#include <array>

#include "client/job/python.h"
#include "common/formats/model_folder.h"
#include "common/io/json.h"
#include "common/spec/data_spec.h"
#include "common/spec/fields.h"
#include "common/spec/names.h"
#include "common/status.h"
#include "google/protobuf/util/json_util.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxModelConfigBytes = 64 << 20;

// Whether the engine has the run's model. If the config cannot be read, the engine says why.
bool IsBuiltIn(const v1::JobSpec& run, const Path& folder) {
  const v1::Model& model = run.model();
  const Json config =
      ParseJsonObject(ReadFile(folder / kConfigFile, kMaxModelConfigBytes).value_or(""))
          .value_or(Json::object());
  if (!config.value("model_type", Json()).is_string()) return true;
  const bool is_classifier =
      config.value("architectures", Json()).dump().find("ForSequenceClassification") !=
      std::string::npos;
  return kBuiltInClasses.contains(config["model_type"]) && model.task() <= v1::Model::CAUSAL_LM &&
         model.implementation() != v1::Model::TRANSFORMERS && !run.data().has_images() &&
         !(is_classifier && !model.task() && run.data().has_prepared());
}

}  // namespace

bool NeedsPreparation(const v1::JobSpec& run, const Locator& locate) {
  const auto is_on_hub = [](const InputPath& input) { return input.path.starts_with("hf://"); };
  if (HasDataset(run.data()) || HasDataset(run.validation().data()) ||
      std::ranges::any_of(InputPaths(run), is_on_hub))
    return true;
  const v1::Model& model = run.model();
  return model.has_hugging_face() && !model.has_graph() && !AsRootPath(model.hugging_face()) &&
         !IsBuiltIn(run, locate(model.hugging_face()));
}

absl::StatusOr<PreparedJob> PrepareJob(const v1::JobSpec& spec, const Path& folder, JobUse use) {
  namespace json = google::protobuf::util;
  std::string text;
  RETURN_IF_ERROR(json::MessageToJsonString(spec, &text, {.preserve_proto_field_names = true}));
  ASSIGN_OR_RETURN(const Json job, ParseJsonObject(text));
  constexpr std::array kUses = {"training", "planning", "preparing"};
  try {
    const Json request = {
        {"job", job}, {"folder", folder.string()}, {"use", kUses.at(static_cast<size_t>(use))}};
    ASSIGN_OR_RETURN(const Json answer, AskPython(request, "this job"));
    PreparedJob prepared;
    RETURN_IF_ERROR(json::JsonStringToMessage(answer.at("job").dump(), &prepared.spec));
    for (const auto& [path, location] : answer.at("locations").items())
      prepared.locations[path] = location.get<std::string>();
    answer.at("warnings").get_to(prepared.warnings);
    return prepared;
  } catch (const Json::exception& error) {
    return BadInput("cannot exchange the job with Python: ", error.what());
  }
}

}  // namespace lockstep
