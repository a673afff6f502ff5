#include "coordinator/cluster/forks.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/formats/model_folder.h"
#include "common/spec/fork_spec.h"
#include "common/spec/job_plan.h"
#include "common/spec/run_spec.h"
#include "common/spec/schedule.h"
#include "common/status.h"
#include "coordinator/cluster/admission.h"
#include "coordinator/cluster/checkpoints.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

using google::protobuf::util::MessageDifferencer;
using InputFiles = google::protobuf::RepeatedPtrField<v1::InputFile>;

// Whether a file is the input `path`, a member of it, or one of its additional chat templates.
bool BelongsTo(const v1::InputFile& file, const std::string& path) {
  return file.path() == path || Path(file.path()).parent_path() == Path(path) / kTemplateFolder;
}

// Returns the request's files, and those of the parent for the other paths that the runs name.
absl::StatusOr<InputFiles> InputsOfFork(const v1::ForkJobRequest& request, const v1::Job& parent,
                                        const std::set<std::string>& paths) {
  std::map<std::string, std::map<std::string, std::string>> digests;
  for (const v1::InputFile& file : parent.inputs())
    digests[file.path()][file.member()] = file.digest();
  InputFiles inputs;
  for (const v1::InputFile& file : request.inputs()) {
    const auto known = digests.find(file.path());
    if (known == digests.end()) {
      *inputs.Add() = file;
    } else if (known->second[file.member()] != file.digest()) {
      return BadInput(file.path(), " has other content than the parent's file of that name; to ",
                      "use the new file, spell its path otherwise, as in ",
                      file.path().starts_with('/') ? "/." : "./", file.path());
    }
  }
  for (const v1::InputFile& file : parent.inputs()) {
    if (std::ranges::any_of(paths, [&](const auto& path) { return BelongsTo(file, path); }))
      *inputs.Add() = file;
  }
  return inputs;
}

// The globs that decide which parameters have a setting, each with the setting. `setting_of` gives
// 0 for a group that leaves it at its default. A parameter follows its first group, so the groups
// before one with the setting count too.
std::vector<std::pair<int, std::string>> DecidingGlobs(
    const v1::Optimizer& optimizer, int (*setting_of)(const v1::Optimizer::Group&)) {
  std::vector<std::pair<int, std::string>> globs;
  size_t decisive = 0;
  for (const v1::Optimizer::Group& group : optimizer.groups()) {
    for (const std::string& glob : group.match()) globs.emplace_back(setting_of(group), glob);
    if (setting_of(group) != 0) decisive = globs.size();
  }
  globs.resize(decisive);
  return globs;
}

absl::Status CheckModelStays(v1::Model before, v1::Model after) {
  for (v1::Model* model : {&before, &after}) {
    model->clear_tensor_plan();
    if (model->has_lora()) model->mutable_lora()->clear_dropout();
  }
  Errors errors;
  for (int i = 0; i < v1::Model::descriptor()->field_count(); ++i) {
    const auto* field = v1::Model::descriptor()->field(i);
    if (MessageDifferencer().CompareWithFields(before, after, {field}, {field})) continue;
    errors.Add("model.", field->name(), " cannot change in a fork, whose checkpoint is of the ",
               "parent's model; export the weights, and start a new job from them");
  }
  return errors.status();
}

// Refuses the changes under which the checkpoint would not be the run's state.
absl::Status CheckChanges(const v1::JobSpec& before, const v1::JobSpec& after,
                          const v1::Checkpoint& manifest) {
  Errors errors;
  errors.Check(CheckModelStays(before.model(), after.model()));
  const auto keep = [&](bool stays, std::string_view what, std::string_view why) {
    if (!stays) errors.Add(what, " cannot change in a fork, as ", why);
  };
  constexpr std::string_view kState = "the checkpoint has the state of the parent's optimizer";
  const v1::Optimizer& was = before.optimizer();
  const v1::Optimizer& is = after.optimizer();
  keep(was.rule_case() == is.rule_case(), "the choice of optimizer.adamw or optimizer.sgd", kState);
  if (was.rule_case() == is.rule_case()) {
    keep(was.adamw().amsgrad() == is.adamw().amsgrad(), "optimizer.adamw.amsgrad", kState);
    keep((was.sgd().momentum() > 0) == (is.sgd().momentum() > 0),
         "whether optimizer.sgd.momentum is 0", kState);
  }
  keep(was.has_muon() == is.has_muon(), "whether there is optimizer.muon", kState);
  const auto muon = [](const v1::Optimizer::Group& group) {
    return group.has_muon() ? (group.muon() ? 1 : -1) : 0;
  };
  keep(DecidingGlobs(was, muon) == DecidingGlobs(is, muon), "what optimizer.groups gives to `muon`",
       kState);
  const auto frozen = [](const v1::Optimizer::Group& group) { return group.frozen() ? 1 : 0; };
  keep(DecidingGlobs(was, frozen) == DecidingGlobs(is, frozen),
       "what optimizer.groups makes `frozen`", kState);
  if (before.loss().has_dpo() != after.loss().has_dpo()) {
    keep(false, "whether there is loss.dpo",
         "its reference is the initial model; export the weights, and start a new job from them");
  } else {
    keep(before.loss().kind_case() == after.loss().kind_case(), "the kind of loss",
         "the model's last layers belong to it");
  }
  const int queue = before.loss().swav().queue_length();
  keep(queue == after.loss().swav().queue_length(), "loss.swav.queue_length",
       "the checkpoint holds the queue");
  keep(queue == 0 || before.batch_size() == after.batch_size(), "batch_size",
       "the checkpoint holds a SwAV queue of whole batches");
  keep((before.precision() == v1::JobSpec::FP64) == (after.precision() == v1::JobSpec::FP64),
       "whether precision is fp64", "that is the type of the checkpoint's tensors");
  if (after.precision() == v1::JobSpec::FP16 && !manifest.has_scaler())
    errors.Add("precision cannot be fp16 in this fork, as the checkpoint has no loss scale");
  if (after.profile().steps_size() > 0 && after.profile().steps(0) <= manifest.step())
    errors.Add("profile.steps must begin after step ", manifest.step(), ", where the fork starts");
  return errors.status();
}

// Returns the settings that decide which samples there are, with the content of each uploaded file
// in place of its path.
v1::Data SamplesOf(v1::Data data, const InputFiles& inputs) {
  const auto by_content = [&](std::string* path) {
    std::map<std::string, std::string> members;
    for (const v1::InputFile& file : inputs) {
      if (file.path() == *path) members[file.member()] = file.digest();
    }
    if (!members.empty()) *path = absl::StrJoin(members, "/", absl::PairFormatter("/"));
  };
  if (data.has_tokens()) by_content(data.mutable_tokens());
  if (data.has_tensors()) by_content(data.mutable_tensors());
  if (data.has_text()) by_content(data.mutable_text());
  if (data.has_images()) by_content(data.mutable_images());
  if (data.has_prepared()) by_content(data.mutable_prepared());
  if (data.has_tokenizer_folder()) by_content(data.mutable_tokenizer_folder());
  for (v1::Data::Source& source : *data.mutable_mix()) {
    if (source.has_tokens()) by_content(source.mutable_tokens());
    if (source.has_prepared()) by_content(source.mutable_prepared());
  }
  data.clear_offset();
  data.clear_shuffle();
  data.clear_workers();
  data.clear_prepared_with();
  return data;
}

// Sets `data.offset` so that the step after the checkpoint starts where the parent's would have, or
// at the beginning of new data.
void PlaceInData(const v1::Job& parent, const v1::JobSpec& before, v1::JobSpec& after,
                 v1::Job& job) {
  if (after.data().has_offset()) return;
  v1::Data was = SamplesOf(before.data(), parent.inputs());
  v1::Data is = SamplesOf(after.data(), job.inputs());
  // An image is the same sample however it is cropped or coloured.
  for (v1::Data* data : {&was, &is}) {
    data->clear_crops();
    data->clear_augment();
    data->clear_mean();
    data->clear_std();
  }
  const int64_t step = job.origin().step();
  const bool is_same = MessageDifferencer::Equivalent(was, is);
  const int64_t place = is_same ? step * before.batch_size() + before.data().offset() : 0;
  if (const int64_t offset = place - step * after.batch_size(); offset != 0)
    after.mutable_data()->set_offset(offset);
  if (is_same) return;
  job.add_warnings(absl::StrCat("run ", after.name(), " has other samples than its parent, so it ",
                                "starts at their beginning"));
}

// The parent's validation loss stays only if the fork would measure the same.
SavedCheckpoint StartOf(SavedCheckpoint saved, const v1::Job& parent, const v1::JobSpec& before,
                        const v1::Job& job, v1::Run& run) {
  const v1::JobSpec& after = run.spec();
  if (!MessageDifferencer::Equivalent(SamplesOf(before.validation().data(), parent.inputs()),
                                      SamplesOf(after.validation().data(), job.inputs())) ||
      !MessageDifferencer::Equivalent(before.loss(), after.loss()) ||
      before.precision() != after.precision() || before.batch_size() != after.batch_size()) {
    saved.manifest.clear_val_loss();
    saved.summary.clear_val_loss();
  }
  // No attempt of the fork wrote it, and the parent's best checkpoint stays with the parent.
  saved.summary.clear_attempt();
  saved.manifest.clear_best_val_loss();
  ConsiderForBest(saved.summary, run);
  if (run.has_best_val_loss()) saved.manifest.set_best_val_loss(run.best_val_loss());
  return saved;
}

}  // namespace

absl::StatusOr<Fork> AdmitFork(const v1::ForkJobRequest& request, const v1::Job& parent, int run,
                               const SavedCheckpoint& saved) {
  if (!request.has_spec()) return BadInput("spec is missing; give the run's spec with the changes");
  if (request.ByteSizeLong() > kMaxJobBytes)
    return BadInput("the request is above the limit of 2 MiB");
  if (request.spec().has_compare() || request.spec().has_recorded())
    return BadInput("a fork cannot have compare or recorded, as a comparison starts at step 0");
  if (saved.folder.empty()) {
    return absl::FailedPreconditionError(
        "the checkpoint is of Lockstep's first release; `lockstep resume --steps` saves a new one");
  }
  const int step = saved.manifest.step();
  const v1::JobSpec& before = parent.runs(run).spec();
  v1::CreateJobRequest creation;
  *creation.mutable_spec() = WithoutStaleFields(request.spec(), before);
  if (!creation.spec().has_seed()) creation.mutable_spec()->set_seed(before.seed());
  creation.set_team(parent.team());
  creation.set_worker(request.worker());
  creation.set_request_id(request.request_id());
  *creation.mutable_warnings() = request.warnings();

  ASSIGN_OR_RETURN(const JobPlan plan, PlanJob(creation.spec(), step));
  Errors errors;
  std::set<std::string> paths;
  for (const v1::JobSpec& after : plan.runs) {
    errors.Check(CheckChanges(before, after, saved.manifest));
    for (const InputPath& input : InputPaths(after)) paths.insert(input.path);
  }
  RETURN_IF_ERROR(errors.status());
  ASSIGN_OR_RETURN(*creation.mutable_inputs(), InputsOfFork(request, parent, paths));

  Fork fork;
  ASSIGN_OR_RETURN(fork.job, AdmitNewJob(creation, step));
  v1::Job& job = fork.job;
  *job.mutable_spec() = request.spec();
  job.mutable_origin()->set_job(parent.id());
  job.mutable_origin()->set_run(parent.runs(run).name());
  job.mutable_origin()->set_step(step);
  for (const v1::RootFile& file : parent.root_files()) {
    if (!request.allow_changed_data() && paths.contains(file.path())) *job.add_root_files() = file;
  }
  for (v1::Run& own : *job.mutable_runs()) {
    own.set_step(step);
    own.set_checkpoint_step(step);
    if (!request.allow_other_numerics() && own.spec().device() == before.device() &&
        own.spec().arithmetic() == before.arithmetic())
      own.set_numerics(parent.runs(run).numerics());
    PlaceInData(parent, before, *own.mutable_spec(), job);
    fork.starts.push_back(StartOf(saved, parent, before, job, own));
  }
  return fork;
}

absl::Status FinishFork(const v1::JobSpec& parent, const v1::Plan& plan, Fork& fork) {
  v1::Job& job = fork.job;
  const int step = job.origin().step();
  // A resume may have changed the parent's schedule since, but an old checkpoint has no rate.
  const v1::Checkpoint& start = fork.starts[0].manifest;
  const double last_rate =
      start.has_lr() ? start.lr() : LearningRate(parent.optimizer(), step, parent.steps());
  for (int index = 0; index < job.runs_size(); ++index) {
    v1::JobSpec& spec = *job.mutable_runs(index)->mutable_spec();
    if (spec.has_epochs()) {
      if (index >= plan.runs_size()) return absl::InternalError("the samples were not counted");
      const double end = spec.epochs() * static_cast<double>(plan.runs(index).samples());
      const double exact = (end - static_cast<double>(spec.data().offset())) / spec.batch_size();
      if (exact > kMaxSteps) return BadInput("epochs gives more than ", kMaxSteps, " steps");
      // The margin keeps the rounding of a number such as 1.1 from adding a step.
      if (exact - 1e-6 <= step) {
        return BadInput("epochs is ", spec.epochs(), ", and the checkpoint of step ", step,
                        " is past that; give the new total");
      }
      spec.set_steps(static_cast<int>(std::ceil(exact - 1e-6)));
      RETURN_IF_ERROR(CheckRun(spec));
    }
    if (spec.steps() <= step) {
      return BadInput("steps is ", spec.steps(), ", and the fork starts after step ", step,
                      "; give a larger total as steps, or an earlier checkpoint with --step");
    }
    if (const std::string jump = RateWarning(spec, step, last_rate); !jump.empty())
      job.add_warnings(jump);
    const int total = spec.optimizer().schedule().total_steps();
    if (spec.steps() < total && spec.steps() != parent.steps() &&
        total == parent.optimizer().schedule().total_steps()) {
      job.add_warnings(absl::StrCat("run ", spec.name(), " ends at step ", spec.steps(),
                                    ", and its decay only at step ", total,
                                    "; to cool it down, set optimizer.schedule.total_steps too"));
    }
  }
  return absl::OkStatus();
}

bool IsRepeat(const v1::ForkJobRequest& request, const v1::Job& job) {
  const v1::Origin& origin = job.origin();
  return origin.job() == request.id() && (request.run().empty() || request.run() == origin.run()) &&
         (!request.has_step() || request.step() == origin.step()) &&
         MessageDifferencer::Equals(request.spec(), job.spec());
}

}  // namespace lockstep
