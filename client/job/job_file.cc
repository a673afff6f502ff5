#include "client/job/job_file.h"

#include <array>
#include <cstdlib>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/job/yaml_proto.h"
#include "client/signal_catcher.h"
#include "common/errors.h"
#include "common/formats/model_folder.h"
#include "common/formats/trace_folder.h"
#include "common/spec/names.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxJobFileBytes = 1 << 20;

// Names that the job file's format sets aside for features that this release lacks.
constexpr auto kPlannedKeys = std::to_array<std::string_view>({
    "JobSpec.attention",
});

absl::Status FindFiles(const Locator& locate, JobFile& job) {
  for (const v1::JobSpec& run : job.plan.runs) {
    if (run.has_recorded() && !AsRootPath(run.recorded()) &&
        !Exists(locate(run.recorded()) / kTraceFile)) {
      return BadInput("recorded: ", run.recorded(), " has no ", kTraceFile,
                      "; run the script with lockstep.Recorder for at least one step");
    }
  }
  // Packing images writes a temporary file.
  const SignalCatcher catcher;
  Errors errors;
  for (const v1::JobSpec& run : job.plan.runs) {
    job.data_roots.merge(DataRoots(run));
    for (const InputPath& input : InputPaths(run)) {
      if (!AsRootPath(input.path))
        errors.Check(AddInput(run, input, locate(input.path), job.inputs));
    }
  }
  RETURN_IF_ERROR(SignalCatcher::Check());
  return errors.status();
}

absl::StatusOr<JobFile> Read(const Path& path, std::span<const std::string> settings, JobUse use) {
  JobFile job;
  ASSIGN_OR_RETURN(job.spec, ParseJobFile(path));
  RETURN_IF_ERROR(ApplySettings(settings, job.spec));
  ASSIGN_OR_RETURN(job.plan, Within(path.string(), PlanJob(job.spec)));
  PreparedJob prepared;
  const Locator locate = [&](const std::string& input) {
    return prepared.locations.contains(input) ? prepared.locations[input]
                                              : LocateInput(path.parent_path(), input);
  };
  const auto needs_it = [&](const v1::JobSpec& run) { return NeedsPreparation(run, locate); };
  if (std::ranges::any_of(job.plan.runs, needs_it)) {
    ASSIGN_OR_RETURN(prepared, PrepareJob(job.spec, path.parent_path(), use));
    job.spec = prepared.spec;
    for (const auto& [made, location] : prepared.locations) job.made.insert(made);
    ASSIGN_OR_RETURN(job.plan, Within(path.string(), PlanJob(job.spec)));
    const auto left = std::ranges::find_if(job.plan.runs, needs_it);
    if (left != job.plan.runs.end() && !job.spec.sweep().empty()) {
      return BadInput("sweep: run ", left->name(), " needs a preparation of its own, and a job is ",
                      "prepared only once; give each model a job of its own");
    }
    for (std::string& warning : prepared.warnings) job.inputs.AddWarning(std::move(warning));
  }
  RETURN_IF_ERROR(FindFiles(locate, job));
  return job;
}

}  // namespace

absl::StatusOr<v1::JobSpec> ParseJobFile(const Path& path) {
  const absl::StatusOr<std::string> text = ReadFile(path, kMaxJobFileBytes);
  if (!text.ok()) return BadInput(text.status().message());
  v1::JobSpec spec;
  RETURN_IF_ERROR(Within(path.string(), ParseYaml(*text, kPlannedKeys, spec)));
  return spec;
}

absl::StatusOr<JobFile> ReadJobFile(const Path& path, std::span<const std::string> settings,
                                    JobUse use) {
  absl::StatusOr<JobFile> job = Read(path, settings, use);
  if (!job.ok() && !absl::IsCancelled(job.status())) return BadInput(job.status().message());
  return job;
}

absl::Status ApplySettings(std::span<const std::string> settings, v1::JobSpec& spec) {
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) return BadInput("--set ", setting, ": write it as a.b=value");
    RETURN_IF_ERROR(Within(
        "--set " + setting,
        SetField(setting.substr(0, equals), setting.substr(equals + 1), kPlannedKeys, spec)));
  }
  for (const std::string& setting : settings) {
    const std::string path = setting.substr(0, setting.find('='));
    for (const auto& [swept, values] : spec.sweep()) {
      if (!(path + ".").starts_with(swept + ".")) continue;
      return BadInput("--set ", setting,
                      " has no effect, as the sweep replaces it; give --set 'sweep.", swept,
                      "=[VALUE]'");
    }
  }
  return absl::OkStatus();
}

Path LocateInput(const Path& folder, const std::string& path) {
  const char* home = std::getenv("HOME");
  if (path.starts_with("~/") && home != nullptr) return Path(home) / path.substr(2);
  return folder / path;
}

absl::Status AddInput(const v1::JobSpec& run, const InputPath& input, const Path& location,
                      JobInputs& inputs) {
  RETURN_IF_ERROR(
      inputs.Add(run, input, location, {}, [] { return !SignalCatcher::has_caught(); }));
  if (input.kind != v1::FieldRole::MODEL_FOLDER && input.kind != v1::FieldRole::TOKENIZER_FOLDER)
    return absl::OkStatus();
  // A folder's members are plain names, so each template in its subfolder is an input of its own.
  // No worker reads those inputs.
  for (const std::string& name : ListChatTemplates(location))
    RETURN_IF_ERROR(inputs.Add(run, {input.field, Path(input.path) / name}, location / name));
  return absl::OkStatus();
}

absl::StatusOr<v1::MeshShape> ParseMesh(const std::string& text) {
  v1::MeshShape mesh;
  std::set<std::string> axes;
  for (const std::string_view part : absl::StrSplit(text, ',')) {
    const std::pair<std::string_view, std::string> pair =
        absl::StrSplit(part, absl::MaxSplits('=', 1));
    const std::string axis(absl::StripAsciiWhitespace(pair.first));
    if (pair.second.empty() || !axes.insert(axis).second)
      return BadInput("--mesh ", text, ": name each axis once, as in replicate=2,shard=3");
    RETURN_IF_ERROR(Within("--mesh", SetField(axis, pair.second, {}, mesh)));
  }
  return mesh;
}

}  // namespace lockstep
