#include "client/job_file.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/image_folder.h"
#include "client/model_folder.h"
#include "client/yaml_proto.h"
#include "common/recording.h"
#include "common/run_spec.h"
#include "common/status.h"
#include "common/subprocess.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxJobFileBytes = 1 << 20;

// Names that the job file's format sets aside for features that this release lacks.
constexpr auto kPlannedKeys =
    std::to_array<std::string_view>({"JobSpec.attention", "JobSpec.priority", "JobSpec.profile"});

Path Locate(const Path& job_file, const std::string& path) {
  const char* home = std::getenv("HOME");
  if (path.starts_with("~/") && home != nullptr) return Path(home) / path.substr(2);
  return job_file.parent_path() / path;
}

absl::Status FindFiles(const Path& job_file, JobFile& job) {
  std::map<std::pair<std::string, std::string>, Path> locations;
  for (const v1::JobSpec& run : job.plan.runs) {
    if (run.has_recorded() && !Exists(Locate(job_file, run.recorded()) / kTraceFile)) {
      return BadInput("recorded: ", run.recorded(), " has no ", kTraceFile,
                      "; run the script with lockstep.Recorder for at least one step");
    }
  }
  for (const v1::JobSpec& run : job.plan.runs) {
    for (const InputPath& input : InputPaths(run)) {
      const Path location = Locate(job_file, input.path);
      if (input.kind == InputPath::kImages) {
        if (locations.contains({input.path, ""})) continue;
        ASSIGN_OR_RETURN(File pack, Within(input.field, PackImages(location, job.plan.warnings)));
        locations[{input.path, ""}] = absl::StrCat("/proc/", getpid(), "/fd/", pack.descriptor());
        job.packs.push_back(std::move(pack));
        continue;
      }
      std::vector<std::string> members = {""};
      std::error_code unreadable;
      if (input.kind == InputPath::kModelFolder) {
        const bool needs_weights = run.model().init() != v1::Model::RANDOM;
        ASSIGN_OR_RETURN(members, Within(input.field, ListModelFolder(location, needs_weights)));
      } else if (input.kind == InputPath::kWeights && is_directory(location, unreadable)) {
        ASSIGN_OR_RETURN(members, Within(input.field, ListWeights(location)));
      }
      for (const std::string& member : members) {
        const Path file = member.empty() ? location : location / member;
        RETURN_IF_ERROR(Within(input.field, File::OpenToRead(file).status()));
        locations[{input.path, member}] = file;
      }
    }
  }

  for (const auto& [name, location] : locations) {
    v1::LocalFile& file = job.files.emplace_back();
    file.set_path(name.first);
    file.set_member(name.second);
    file.set_location(location.string());
  }
  return absl::OkStatus();
}

absl::StatusOr<JobFile> Read(const Path& path, std::span<const std::string> settings) {
  JobFile job;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobFileBytes));
  RETURN_IF_ERROR(Within(path.string(), ParseYaml(text, kPlannedKeys, job.spec)));
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) return BadInput("--set ", setting, ": write it as a.b=value");
    RETURN_IF_ERROR(Within(
        "--set " + setting,
        SetField(setting.substr(0, equals), setting.substr(equals + 1), kPlannedKeys, job.spec)));
  }
  ASSIGN_OR_RETURN(job.plan, Within(path.string(), PlanJob(job.spec)));
  RETURN_IF_ERROR(FindFiles(path, job));
  return job;
}

}  // namespace

absl::StatusOr<JobFile> ReadJobFile(const Path& path, std::span<const std::string> settings) {
  absl::StatusOr<JobFile> job = Read(path, settings);
  if (!job.ok()) return BadInput(job.status().message());
  return job;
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

absl::StatusOr<v1::Plan> CheckWithEngine(const JobFile& job, bool estimate) {
  v1::CheckTask task;
  task.set_estimate(estimate);
  task.mutable_runs()->Assign(job.plan.runs.begin(), job.plan.runs.end());
  task.mutable_files()->Assign(job.files.begin(), job.files.end());
  ASSIGN_OR_RETURN(const std::string program, SiblingProgram("lockstep-rank"));
  ASSIGN_OR_RETURN(const std::string answer,
                   RunProgram({program, "check"}, task.SerializeAsString()));
  v1::CheckResult result;
  if (!result.ParseFromString(answer)) return absl::InternalError(program + " gave no answer");
  if (!result.error().empty()) return BadInput(result.error());
  result.mutable_plan()->mutable_warnings()->Add(job.plan.warnings.begin(),
                                                 job.plan.warnings.end());
  return result.plan();
}

}  // namespace lockstep
