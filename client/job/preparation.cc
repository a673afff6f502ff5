#include "client/job/preparation.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/time/clock.h"
#include "client/signal_catcher.h"
#include "common/formats/model_folder.h"
#include "common/io/json.h"
#include "common/io/subprocess.h"
#include "common/spec/data_spec.h"
#include "common/spec/fields.h"
#include "common/spec/names.h"
#include "common/status.h"
#include "google/protobuf/util/json_util.h"

namespace lockstep {
namespace {

// The version of the request and the answer, which python/lockstep/__main__.py reads and writes.
constexpr int kPreparationVersion = 1;
constexpr int64_t kMaxPreparationBytes = 64 << 20;

// Whether the engine has the run's model. If the config cannot be read, the engine says why.
bool IsBuiltIn(const v1::JobSpec& run, const Path& folder) {
  const v1::Model& model = run.model();
  const Json config =
      ParseJsonObject(ReadFile(folder / kConfigFile, kMaxPreparationBytes).value_or(""))
          .value_or(Json::object());
  if (!config.value("model_type", Json()).is_string()) return true;
  const bool is_classifier =
      config.value("architectures", Json()).dump().find("ForSequenceClassification") !=
      std::string::npos;
  return kBuiltInClasses.contains(config["model_type"]) && model.task() <= v1::Model::CAUSAL_LM &&
         model.implementation() != v1::Model::TRANSFORMERS && !run.data().has_images() &&
         !(is_classifier && !model.task() && run.data().has_prepared());
}

absl::StatusOr<Json> AskPython(const Json& request) {
  const char* chosen = std::getenv("LOCKSTEP_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  ASSIGN_OR_RETURN(const File in, File::InMemory(request.dump()));
  ASSIGN_OR_RETURN(const File out, File::InMemory(""));
  const SignalCatcher catcher;
  // With a safe path, Python imports nothing from the current folder, which may be a model's.
  ASSIGN_OR_RETURN(Subprocess child,
                   Subprocess::Start(
                       {.arguments = {"/usr/bin/env", "PYTHONSAFEPATH=1", python, "-m", "lockstep"},
                        .descriptors = {in.descriptor(), out.descriptor(), STDERR_FILENO},
                        .orphan_signal = SIGTERM}));
  while (!child.Poll() && !SignalCatcher::has_caught()) absl::SleepFor(absl::Milliseconds(5));
  child.Signal(SIGTERM);
  const absl::Status end = child.Wait();
  RETURN_IF_ERROR(SignalCatcher::Check());
  ASSIGN_OR_RETURN(const std::string text, out.ReadAll(kMaxPreparationBytes));
  if (absl::StatusOr<Json> answer = ParseJsonObject(text); answer.ok()) return answer;
  return BadInput("this job needs Python on the client, but `", python, " -m lockstep` ",
                  end.ok() ? "gave no answer" : end.message(),
                  "; run `pip install 'lockstep[all]'`, or set LOCKSTEP_PYTHON to a Python that "
                  "has it");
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
    ASSIGN_OR_RETURN(const Json answer, AskPython({{"version", kPreparationVersion},
                                                   {"job", job},
                                                   {"folder", folder.string()},
                                                   {"use", kUses.at(static_cast<size_t>(use))}}));
    if (answer.contains("error")) return BadInput(answer["error"].get<std::string>());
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
