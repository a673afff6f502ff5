#include "common/spec/job_plan.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/formats/trace_folder.h"
#include "common/spec/fields.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int kMaxCandidates = 100;
constexpr size_t kMaxNameBytes = 200;

// Returns `job` with each top-level field that `changes` sets replaced whole.
v1::JobSpec Replace(v1::JobSpec job, const v1::JobSpec& changes) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::JobSpec::GetReflection()->ListFields(changes, &fields);
  for (const auto* field : fields) v1::JobSpec::GetReflection()->ClearField(&job, field);
  // `cut.data` and `micro_batch_size` state the same thing, so changing one drops the other.
  if (changes.cut().has_data()) job.clear_micro_batch_size();
  if (changes.has_micro_batch_size()) job.mutable_cut()->clear_data();
  job.MergeFrom(changes);
  return job;
}

std::vector<v1::JobSpec> Expand(v1::JobSpec job) {
  if (!job.has_compare()) {
    job.set_name("main");
    return {job};
  }
  const v1::Compare compare = job.compare();
  job.clear_compare();

  v1::JobSpec reference = job;
  reference.set_name("reference");
  reference.clear_mesh();
  std::vector<v1::JobSpec> runs = {Replace(reference, compare.reference())};
  for (const v1::JobSpec& candidate : compare.candidates()) {
    job.set_name(absl::StrCat("candidate-", runs.size()));
    runs.push_back(Replace(job, candidate));
  }
  return runs;
}

// If a candidate is recorded, makes every run start from the weights in its trace and take the
// trace's batches.
absl::Status FollowRecording(const v1::JobSpec& job, std::vector<v1::JobSpec>& runs,
                             std::vector<std::string>& warnings) {
  if (job.has_recorded() || job.compare().reference().has_recorded())
    return BadInput("recorded applies only to one of compare.candidates");
  std::optional<std::string> folder;
  for (v1::JobSpec candidate : job.compare().candidates()) {
    if (!candidate.has_recorded()) continue;
    if (folder) return BadInput("compare: two candidates are recorded; give each a job of its own");
    folder = candidate.recorded();
    candidate.clear_recorded();
    candidate.clear_name();
    if (folder->empty() || candidate.ByteSizeLong() > 0)
      return BadInput("compare: a recorded candidate takes a folder and a name, and nothing else");
  }
  if (!folder) return absl::OkStatus();
  if (job.compare().require() == v1::Compare::IDENTICAL)
    return BadInput("compare.require: a recorded script has no fingerprints; remove it");
  if (job.has_epochs()) return BadInput("epochs does not apply to a recorded script; give steps");
  if (std::ranges::any_of(
          runs, [](const auto& run) { return run.has_data() || run.model().has_weights(); }))
    warnings.emplace_back(
        "the recorded batches and weights take the place of data and model.weights");
  for (v1::JobSpec& run : runs) {
    run.clear_data();
    run.mutable_data()->set_tensors(FileOfTrace(*folder, kBatchesFile));
    run.mutable_data()->set_shuffle(false);
    v1::Model& model = *run.mutable_model();
    if (model.has_hugging_face()) model.set_init(v1::Model::RANDOM);
    model.clear_weights();
    model.mutable_weights()->set_from(FileOfTrace(*folder, kInitialFile));
    model.mutable_weights()->set_all_buffers(true);
  }
  return absl::OkStatus();
}

// Gives a recorded candidate the reference's spec, against which its trace is checked. It trains
// nothing, and one rank reads the trace.
void MirrorReference(std::vector<v1::JobSpec>& runs) {
  for (v1::JobSpec& run : runs) {
    if (!run.has_recorded()) continue;
    v1::JobSpec mirror = runs[0];
    mirror.set_name(run.name());
    mirror.set_recorded(run.recorded());
    *mirror.mutable_mesh() = WithAllAxes({});
    ClearFields(v1::FieldRole::MEASUREMENT, mirror);
    run = mirror;
  }
}

absl::Status CheckName(std::string_view field, const std::string& name) {
  if (name.size() > kMaxNameBytes || std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return BadInput(field, " must be one line of at most ", kMaxNameBytes, " bytes");
  }
  return absl::OkStatus();
}

absl::Status CheckLabels(const v1::JobSpec& job) {
  constexpr size_t kMaxLabels = 256;
  constexpr size_t kMaxLabelBytes = 64 << 10;
  if (job.labels().size() > kMaxLabels)
    return BadInput("labels has more than ", kMaxLabels, " entries");
  for (const auto& [key, value] : job.labels()) {
    if (key.size() + value.size() > kMaxLabelBytes)
      return BadInput("labels: a label is larger than 64 KiB");
  }
  return absl::OkStatus();
}

absl::Status CheckRunNames(const std::vector<v1::JobSpec>& runs) {
  std::set<std::string> seen;
  for (const v1::JobSpec& run : runs) {
    const std::string& name = run.name();
    RETURN_IF_ERROR(CheckName("compare: a run's name", name));
    if (name.empty() || name == "." || name == ".." || absl::StrContains(name, '/')) {
      return BadInput("compare: the run name \"", name, "\" cannot name a folder; choose another");
    }
    if (!seen.insert(name).second) {
      return BadInput("compare: two runs have the name \"", name, "\"; rename one");
    }
    if (run.has_compare()) return BadInput("compare: run ", name, " has a compare of its own");
  }
  return absl::OkStatus();
}

// Fills in `cut.data` with the fewest micro-batches that keep every run's mesh busy. If a mesh is
// too large for its batch, CheckRun reports that later.
void ResolveDataCut(std::vector<v1::JobSpec>& runs) {
  int64_t tiles = 1;
  for (const v1::JobSpec& run : runs) {
    const int64_t ranks = std::clamp<int64_t>(int64_t{run.mesh().replicate()} * run.mesh().shard(),
                                              0, std::abs(run.batch_size()));
    tiles = std::max(tiles, std::min<int64_t>(ranks * run.mesh().pipeline(), run.batch_size()));
  }
  for (v1::JobSpec& run : runs) {
    if (!run.cut().has_data()) run.mutable_cut()->set_data(static_cast<int>(tiles));
  }
}

// On each axis, `min_mesh` may exceed some of the job's meshes, such as the reference's, but not
// all of them.
absl::Status CheckMinMesh(const std::vector<v1::JobSpec>& runs) {
  for (const v1::JobSpec& run : runs) {
    const auto least = AxesOf(MinMesh(run));
    for (size_t axis = 0; axis < least.size(); ++axis) {
      int most = 1;
      for (const v1::JobSpec& any : runs) most = std::max(most, AxesOf(any.mesh())[axis].second);
      const auto& [name, size] = least[axis];
      if (size <= most) continue;
      return BadInput("min_mesh.", name, " is ", size, ", but mesh.", name, " is ", most,
                      "; a mesh only shrinks, so use 1 to ", most);
    }
  }
  return absl::OkStatus();
}

void AddWarnings(const std::vector<v1::JobSpec>& runs, const v1::Compare& compare,
                 std::vector<std::string>& warnings) {
  for (size_t i = 1; i < runs.size(); ++i) {
    const auto task = TaskDifferences(runs[0], runs[i]);
    const auto rounding = RoundingDifferences(runs[0], runs[i]);
    if (!task.empty()) {
      warnings.push_back(absl::StrCat(runs[i].name(),
                                      " differs from the reference by construction (",
                                      absl::StrJoin(task, ", "), ")"));
    }
    if (!rounding.empty() && compare.require() == v1::Compare::IDENTICAL) {
      warnings.push_back(absl::StrCat(
          runs[i].name(), " rounds differently from the reference (", absl::StrJoin(rounding, ", "),
          "), so it is unlikely to be identical, which compare.require asks for"));
    }
  }
  const auto is_alone = [](const v1::JobSpec& run) { return RankCount(run.mesh()) == 1; };
  if (std::ranges::any_of(runs, &v1::JobSpec::has_audit) && std::ranges::all_of(runs, is_alone))
    warnings.emplace_back(
        "audit: one rank has no second device, so the audit finds only transient faults");
}

}  // namespace

absl::StatusOr<JobPlan> PlanJob(const v1::JobSpec& job) {
  RETURN_IF_ERROR(CheckName("name", job.name()));
  const int candidates = job.compare().candidates_size();
  if (job.has_compare() && (candidates == 0 || candidates > kMaxCandidates)) {
    return BadInput("compare.candidates has ", candidates, " entries; give 1 to ", kMaxCandidates);
  }
  std::vector<v1::JobSpec> runs = Expand(job);
  RETURN_IF_ERROR(CheckRunNames(runs));
  RETURN_IF_ERROR(CheckLabels(job));
  if (std::ranges::any_of(runs, [&](const auto& run) { return run.priority() != job.priority(); }))
    return BadInput("compare: priority is the whole job's; give it at the top");
  if (!v1::Compare::Requirement_IsValid(job.compare().require()))
    return BadInput("compare.require has a value that this release does not know");
  std::vector<std::string> warnings;
  RETURN_IF_ERROR(FollowRecording(job, runs, warnings));
  for (v1::JobSpec& run : runs) FillDefaults(run);
  ResolveDataCut(runs);
  MirrorReference(runs);
  for (const v1::JobSpec& run : runs) {
    const absl::Status status = CheckRun(run);
    RETURN_IF_ERROR(job.has_compare() ? Within("run " + run.name(), status) : status);
  }
  RETURN_IF_ERROR(CheckMinMesh(runs));
  AddWarnings(runs, job.compare(), warnings);
  return JobPlan{.runs = runs, .warnings = warnings};
}

std::vector<std::string> TaskDifferences(const v1::JobSpec& a, const v1::JobSpec& b) {
  return DifferingFields(v1::FieldRole::TASK, a, b);
}

std::vector<std::string> RoundingDifferences(const v1::JobSpec& a, const v1::JobSpec& b) {
  std::vector<std::string> fields = DifferingFields(v1::FieldRole::ROUNDING, a, b);
  // The backend chooses the order of a native sum, so even two native runs may round differently.
  if (a.reduction() == v1::JobSpec::NATIVE && b.reduction() == v1::JobSpec::NATIVE)
    fields.emplace_back("reduction");
  return fields;
}

std::string CutDependenceWarning(const std::string& run, const std::string& dependence) {
  return absl::StrCat(run, " differs from the reference by construction (cut.data, as ", dependence,
                      ")");
}

}  // namespace lockstep
