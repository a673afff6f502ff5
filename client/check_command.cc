#include "client/check_command.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/strings/str_join.h"
#include "client/job/job_file.h"
#include "client/job/python.h"
#include "client/watching.h"
#include "common/errors.h"
#include "common/spec/optimizer_spec.h"
#include "common/spec/run_spec.h"
#include "common/spec/schedule.h"
#include "common/status.h"
#include "display/format.h"
#include "display/report.h"
#include "google/protobuf/util/json_util.h"

namespace lockstep {
namespace {

// The two runs of a check, and their results.
class CheckResults : public ReportSource {
 public:
  absl::Status Read(const Json& answer) {
    using google::protobuf::util::JsonStringToMessage;
    RETURN_IF_ERROR(JsonStringToMessage(answer.at("job").dump(), &job));
    for (const auto& [run, list] : answer.at("metrics").items())
      RETURN_IF_ERROR(JsonStringToMessage(list.dump(), &metrics_[run]));
    return JsonStringToMessage(answer.at("distances").dump(), &distances_);
  }

  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& /*id*/,
                                                  const std::string& run) override {
    return metrics_[run];
  }
  absl::StatusOr<v1::MemoryProfile> Memory(const std::string& /*id*/, const std::string& /*run*/,
                                           int /*stage*/) override {
    return absl::FailedPreconditionError("a check measures no memory");
  }
  absl::StatusOr<v1::Distances> Distances(const std::string& /*id*/, const std::string& /*run*/,
                                          bool /*of_twins*/) override {
    return distances_;
  }

  v1::Job job;

 private:
  std::map<std::string, v1::ListMetricsResponse> metrics_;
  v1::Distances distances_;
};

// Returns a warning about the job's fields to which a script is not held, if it has any.
std::vector<std::string> WarningsOfRecipe(const v1::JobSpec& job) {
  constexpr std::array kUsed = {"name", "optimizer", "batch_size", "steps"};
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::JobSpec::GetReflection()->ListFields(job, &fields);
  std::vector<std::string> unused;
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (std::ranges::count(kUsed, field->name()) == 0) unused.emplace_back(field->name());
  }
  if (unused.empty()) return {};
  return {absl::StrCat("--job holds the script to the optimizer, its schedule and batch_size, and ",
                       "not to the job's ", absl::StrJoin(unused, ", "),
                       "; a `recorded` candidate is compared with a job's model too")};
}

absl::StatusOr<Json> RecipeOf(v1::JobSpec job, int steps) {
  FillDefaults(job);
  const v1::Optimizer& optimizer = job.optimizer();
  const v1::Optimizer::Schedule& schedule = optimizer.schedule();
  if (optimizer.has_muon()) {
    return BadInput("optimizer.muon: a check judges updates element by element, and Muon mixes ",
                    "them; check the script without --job");
  }
  RETURN_IF_ERROR(AllErrors({CheckOptimizer(optimizer), CheckSchedule(schedule, job.steps())}));
  if (optimizer.has_larc()) return BadInput("a script cannot be held to optimizer.larc; remove it");
  if (schedule.decay() > v1::Optimizer::Schedule::CONSTANT && !schedule.has_total_steps() &&
      job.steps() < 1) {
    return BadInput("optimizer.schedule decays, so give steps or schedule.total_steps: the length ",
                    "of the script's whole training");
  }
  if (job.has_batch_size() && job.batch_size() < 1)
    return BadInput("batch_size is ", job.batch_size(), "; give at least 1, or leave it out");
  std::string text;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(
      optimizer, &text, {.preserve_proto_field_names = true}));
  Json recipe = {{"batch_size", job.batch_size()}, {"has_lora", job.model().has_lora()}};
  ASSIGN_OR_RETURN(recipe["optimizer"], ParseJsonObject(text));
  for (int step = 1; step <= steps; ++step)
    recipe["rates"].push_back(LearningRate(optimizer, step, job.steps()));
  return recipe;
}

// The variables that may change on the way to our Python, and that the script must get as they are.
Json UsersVariables() {
  Json variables;
  for (const char* name : {"PATH", "PYTHONPATH", "PYTHONSAFEPATH"}) {
    const char* value = std::getenv(name);
    variables[name] = value == nullptr ? Json() : Json(value);
  }
  return variables;
}

std::string CheckText(const v1::Job& job) { return VerdictNotes(*job.runs().rbegin()); }

}  // namespace

absl::StatusOr<ExitCode> CheckCommand(const Arguments& arguments) {
  const int steps = arguments.steps.value_or(kDefaultCheckSteps);
  const absl::Duration timeout = arguments.duration.value_or(absl::Minutes(30));
  Json request = {{"use", "checking"},
                  {"command", arguments.command},
                  {"variables", UsersVariables()},
                  {"steps", steps},
                  {"timeout_seconds", absl::ToDoubleSeconds(timeout)},
                  {"folder", arguments.folder}};
  std::vector<std::string> warnings;
  if (!arguments.job_file.empty()) {
    ASSIGN_OR_RETURN(const v1::JobSpec job, ParseJobFile(arguments.job_file));
    ASSIGN_OR_RETURN(request["recipe"], Within(arguments.job_file, RecipeOf(job, steps)));
    warnings = WarningsOfRecipe(job);
  }
  if (!arguments.file.empty())
    RETURN_IF_ERROR(Within("--report", AtomicFile::Create(arguments.file).status()));

  CheckResults results;
  try {
    ASSIGN_OR_RETURN(const Json answer, AskPython(request, "check"));
    if (answer.contains("failure")) return absl::AbortedError(answer["failure"].get<std::string>());
    RETURN_IF_ERROR(results.Read(answer));
  } catch (const Json::exception& error) {
    return BadInput("cannot pass the command to Python: ", error.what());
  }
  v1::Job& job = results.job;
  job.set_name(absl::StrJoin(arguments.command, " "));
  job.mutable_warnings()->Add(warnings.begin(), warnings.end());
  Warn(job.warnings());
  Print(arguments, job, CheckText);
  if (!arguments.file.empty()) {
    ASSIGN_OR_RETURN(const std::string page, ReportPage(results, job, /*is_served=*/false));
    RETURN_IF_ERROR(Within("--report", WriteFile(arguments.file, page)));
  }
  return Outcome(job);
}

}  // namespace lockstep
