#include "common/spec/job_plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/formats/trace_folder.h"
#include "common/spec/arithmetic.h"
#include "common/spec/fields.h"
#include "common/spec/run_spec.h"
#include "common/spec/sweep.h"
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

absl::StatusOr<std::vector<v1::JobSpec>> Expand(v1::JobSpec job) {
  if (!job.sweep().empty()) return ExpandSweep(job);
  if (!job.has_compare()) {
    job.set_name("main");
    return std::vector{job};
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
  const bool is_long = name.size() > kMaxNameBytes;
  if (!is_long && std::ranges::none_of(name, absl::ascii_iscntrl)) return absl::OkStatus();
  return BadInput(field, " must be one line of at most ", kMaxNameBytes, " bytes, but has ",
                  is_long ? absl::StrCat(name.size()) : "a control character");
}

absl::Status CheckLabels(const v1::JobSpec& job) {
  constexpr size_t kMaxLabels = 256;
  constexpr size_t kMaxLabelBytes = 64 << 10;
  if (job.labels().size() > kMaxLabels)
    return BadInput("labels has more than ", kMaxLabels, " entries: it has ", job.labels().size());
  for (const auto& [key, value] : job.labels()) {
    if (key.size() + value.size() > kMaxLabelBytes)
      return BadInput("labels: a label is larger than 64 KiB");
  }
  return absl::OkStatus();
}

absl::Status CheckRunNames(const std::vector<v1::JobSpec>& runs) {
  Errors errors;
  std::set<std::string> seen;
  for (const v1::JobSpec& run : runs) {
    const std::string& name = run.name();
    if (!errors.Check(CheckName("compare: a run's name", name))) continue;
    if (name.empty() || name == "." || name == ".." || absl::StrContains(name, '/')) {
      errors.Add("compare: the run name \"", name, "\" cannot name a folder; choose another");
    } else if (!seen.insert(name).second) {
      errors.Add("compare: two runs have the name \"", name, "\"; rename one");
    }
    if (run.has_compare()) errors.Add("compare: run ", name, " has a compare of its own");
  }
  return errors.status();
}

absl::Status CheckStart(const v1::JobSpec& run, int start_step) {
  const int64_t least = -int64_t{start_step} * run.batch_size();
  if (run.data().offset() >= least) return absl::OkStatus();
  return BadInput("data.offset is ", run.data().offset(), ", so step ", int64_t{start_step} + 1,
                  " would start before the first sample; give at least ", least);
}

// Runs inherit the job's fields, and with them its errors. So each error is listed once, and it
// names the runs that have it unless all do.
absl::Status CheckEachRun(const std::vector<v1::JobSpec>& runs, int start_step) {
  Errors distinct;
  std::map<std::string, std::vector<std::string_view>> runs_with;
  for (const v1::JobSpec& run : runs) {
    Errors own;
    if (own.Check(CheckRun(run))) own.Check(CheckStart(run, start_step));
    for (const std::string& message : own.messages()) {
      distinct.Add(message);
      runs_with[message].push_back(run.name());
    }
  }
  Errors errors;
  for (const std::string& message : distinct.messages()) {
    const std::vector<std::string_view>& names = runs_with[message];
    if (names.size() == runs.size()) {
      errors.Add(message);
    } else {
      errors.Add("run ", names[0].substr(0, kMaxNameBytes),
                 names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "", ": ",
                 message);
    }
  }
  return errors.status();
}

// Fills in `cut.data` with the fewest micro-batches that keep every run's mesh busy. If a mesh is
// too large for its batch, CheckRun reports that later.
void ResolveDataCut(std::span<v1::JobSpec> runs) {
  int64_t tiles = 1;
  for (const v1::JobSpec& run : runs) {
    const int64_t ranks = std::clamp<int64_t>(DataRanks(run.mesh()), 0, std::abs(run.batch_size()));
    tiles = std::max(tiles, std::min<int64_t>(ranks * run.mesh().pipeline(), run.batch_size()));
  }
  for (v1::JobSpec& run : runs) {
    if (!run.cut().has_data()) run.mutable_cut()->set_data(static_cast<int>(tiles));
  }
}

// On each axis, `min_mesh` may exceed some of the job's meshes, such as the reference's, but not
// all of them.
absl::Status CheckMinMesh(const std::vector<v1::JobSpec>& runs) {
  Errors errors;
  for (const v1::JobSpec& run : runs) {
    const auto least = AxesOf(MinMesh(run));
    for (size_t axis = 0; axis < least.size(); ++axis) {
      std::set<int> sizes;
      for (const v1::JobSpec& any : runs) sizes.insert(AxesOf(any.mesh())[axis].second);
      const int most = *sizes.rbegin();
      const auto& [name, size] = least[axis];
      // CheckRun reports a mesh with an empty axis.
      if (size <= most || *sizes.begin() < 1) continue;
      errors.Add("min_mesh.", name, " is ", size, ", but mesh.", name, " is ", most,
                 "; a mesh only shrinks, so use 1 to ", most);
    }
  }
  return errors.status();
}

void AddWarnings(const std::vector<v1::JobSpec>& runs, const v1::Compare& compare,
                 std::vector<std::string>& warnings) {
  for (size_t i = 1; i < runs.size() && !compare.candidates().empty(); ++i) {
    const auto task = TaskDifferences(runs[0], runs[i]);
    std::vector<std::string> rounding = RoundingDifferences(runs[0], runs[i]);
    // What a default arithmetic will be is not known yet.
    if (!runs[0].arithmetic() && !runs[i].arithmetic()) std::erase(rounding, "threads");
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

absl::StatusOr<JobPlan> PlanJob(const v1::JobSpec& job, int start_step) {
  Errors errors;
  errors.Check(CheckName("name", job.name()));
  errors.Check(CheckLabels(job));
  const int candidates = job.compare().candidates_size();
  if (job.has_compare() && (candidates == 0 || candidates > kMaxCandidates))
    errors.Add("compare.candidates has ", candidates, " entries; give 1 to ", kMaxCandidates);
  if (candidates > kMaxCandidates) return errors.status();
  ASSIGN_OR_RETURN(std::vector<v1::JobSpec> runs, Expand(job));
  const auto has_sweep = [](const v1::JobSpec& run) { return !run.sweep().empty(); };
  if (job.has_compare() && std::ranges::any_of(runs, has_sweep))
    errors.Add("compare: a run has a sweep, which only a job with no compare can have");
  errors.Check(CheckRunNames(runs));
  if (std::ranges::any_of(runs, [&](const auto& run) { return run.priority() != job.priority(); }))
    errors.Add("compare: priority is the whole job's; give it at the top");
  if (!v1::Compare::Requirement_IsValid(job.compare().require()))
    errors.Add("compare.require has a value that this release does not know");
  std::vector<std::string> warnings;
  // Without their trace, the runs would be refused for lack of data too.
  if (!errors.Check(FollowRecording(job, runs, warnings))) return errors.status();
  for (v1::JobSpec& run : runs) FillDefaults(run);
  // The runs of a sweep are not compared, so each gets the cut that it would have on its own.
  if (has_sweep(job)) {
    for (v1::JobSpec& run : runs) ResolveDataCut({&run, 1});
  } else {
    ResolveDataCut(runs);
  }
  MirrorReference(runs);
  errors.Check(CheckEachRun(runs, start_step));
  errors.Check(CheckMinMesh(runs));
  RETURN_IF_ERROR(errors.status());
  AddWarnings(runs, job.compare(), warnings);
  return JobPlan{.runs = runs, .warnings = warnings};
}

std::vector<std::string> TaskDifferences(const v1::JobSpec& a, const v1::JobSpec& b) {
  return DifferingFields(v1::FieldRole::TASK, a, b);
}

std::vector<std::string> RoundingDifferences(const v1::JobSpec& a, const v1::JobSpec& b) {
  std::vector<std::string> fields = DifferingFields(v1::FieldRole::ROUNDING, a, b);
  if (IsPortable(a) && IsPortable(b)) std::erase(fields, "threads");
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
