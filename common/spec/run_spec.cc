#include "common/spec/run_spec.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/errors.h"
#include "common/proto_time.h"
#include "common/spec/arithmetic.h"
#include "common/spec/names.h"
#include "common/spec/optimizer_spec.h"
#include "common/spec/schedule.h"
#include "common/spec/tuning_spec.h"
#include "common/spec/vision_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int kMaxRanks = 1 << 16;
constexpr int kMaxThreads = 1024;
constexpr int kMaxBatchSize = 1 << 24;
int MicroBatchCount(const v1::JobSpec& run) {
  return (run.batch_size() - 1) / run.micro_batch_size() + 1;
}

// Whether it is clear which kind of model is meant, and so which loss and data it takes.
bool IsKindClear(const v1::Model& model) {
  const bool needs_head = model.has_regnet() && model.regnet().preset() != v1::RegNet::TINY;
  return ModelSources(model).size() == 1 &&
         (needs_head ? model.head().kind_case() != v1::Head::KIND_NOT_SET : !model.has_head());
}

absl::Status CheckModel(const v1::Model& model) {
  if (const std::vector<std::string> sources = ModelSources(model); sources.size() != 1) {
    return BadInput(
        "model needs exactly one of hugging_face, exported, llama, gpt2, regnet and layers, but "
        "has ",
        sources.empty() ? "none" : absl::StrJoin(sources, " and "));
  }
  Errors errors;
  if ((!model.layers().empty() || model.has_regnet()) && model.has_config())
    errors.Add("model.config does not apply to model.layers or model.regnet; remove it");
  for (const auto& [field, is_given] :
       {std::pair{"model.init", model.has_init()}, {"model.config", model.has_config()}}) {
    if (!model.has_exported() || !is_given) continue;
    errors.Add(field,
               " does not apply to model.exported; remove it, and export the model you want");
  }
  if (!model.has_hugging_face() &&
      (model.has_task() || model.has_implementation() || model.has_graph()))
    errors.Add("model: task, implementation and graph apply only to hugging_face; remove them");
  errors.Check(CheckRegNet(model));
  if (model.has_lora()) errors.Check(CheckLora(model.lora()));
  return errors.status();
}

absl::Status CheckLoss(const v1::JobSpec& run) {
  if (run.loss().has_dpo()) return CheckDpo(run);
  if (run.loss().has_whole_batch()) {
    if (!run.model().has_exported()) {
      return BadInput("loss.whole_batch is only for model.exported, as the built-in losses always ",
                      "see the whole batch; remove it");
    }
    if (run.loss().kind_case() == v1::Loss::KIND_NOT_SET && !run.loss().has_gradient_penalty())
      return absl::OkStatus();
  }
  if (run.model().layers().empty() && !run.model().has_head()) {
    return run.has_loss() ? BadInput("loss does not apply, as this model brings its own; remove it")
                          : absl::OkStatus();
  }
  if (run.loss().kind_case() == v1::Loss::KIND_NOT_SET) {
    return BadInput("loss is missing; give mse, cross_entropy, swav, simclr or barlow_twins");
  }
  if (run.loss().has_gradient_penalty() &&
      (run.model().layers().empty() || run.batch_norm().sync())) {
    return BadInput(
        "loss.gradient_penalty works only with model.layers, and without batch_norm.sync");
  }
  return CheckNotNegative("loss.gradient_penalty", run.loss().gradient_penalty());
}

absl::Status CheckBatchNorm(const v1::JobSpec& run) {
  const v1::BatchNorm& norm = run.batch_norm();
  Errors errors;
  if (norm.has_group_size() && !norm.sync()) {
    errors.Add("batch_norm.group_size has no effect without `sync: true`");
  } else {
    errors.Check(CheckRange("batch_norm.group_size", norm.group_size(), 0, INT32_MAX));
  }
  if (norm.has_broadcast_buffers() && norm.broadcast_buffers() != run.broadcast_buffers())
    errors.Add("broadcast_buffers and batch_norm.broadcast_buffers disagree; keep one");
  return errors.status();
}

absl::Status CheckValidation(const v1::JobSpec& run) {
  const v1::Validation& validation = run.validation();
  Errors errors;
  if (validation.data().has_shuffle())
    errors.Add("validation.data.shuffle has no effect, as each sample is used once; remove it");
  if (!validation.data().mix().empty())
    errors.Add("validation.data.mix has no use for weights, as each sample is used once; give one ",
               "dataset, whose glob may name several files");
  if (validation.data().has_offset()) errors.Add("validation.data.offset has no effect; remove it");
  if (validation.has_every())
    errors.Check(CheckRange("validation.every", validation.every(), 1, kMaxSteps));
  errors.Check(CheckData("validation.data", validation.data(), run.model()));
  return errors.status();
}

// Applies the rules of images alone, for a run whose model or loss is too wrong for the others.
absl::Status CheckImagesAlone(const v1::JobSpec& run) {
  v1::JobSpec images;
  if (run.data().has_images()) *images.mutable_data() = run.data();
  if (run.validation().data().has_images()) *images.mutable_validation() = run.validation();
  if (run.model().has_hugging_face()) images.mutable_model()->set_hugging_face("");
  return CheckVision(images);
}

absl::Status CheckLength(const v1::JobSpec& run) {
  if (run.has_steps()) return CheckRange("steps", run.steps(), 1, kMaxSteps);
  if (!run.has_epochs()) return BadInput("steps is missing; give steps or epochs");
  return CheckPositive("epochs", run.epochs());
}

absl::Status CheckBatchSize(const v1::JobSpec& run) {
  if (!run.has_batch_size()) return BadInput("batch_size is missing; give the samples per step");
  return CheckRange("batch_size", run.batch_size(), 1, kMaxBatchSize);
}

absl::Status CheckMeshSizes(const v1::MeshShape& mesh) {
  Errors errors;
  int room = kMaxRanks;
  for (const auto& [axis, size] : AxesOf(mesh)) {
    if (errors.Check(CheckRange("mesh." + axis, size, 1, room))) room /= size;
  }
  return errors.status();
}

absl::Status CheckModelCuts(const v1::JobSpec& run, bool has_sound_mesh) {
  constexpr int kMaxSlices = 1024;
  const v1::Cut& cut = run.cut();
  Errors errors;
  for (const auto& [axis, slices, ranks] :
       {std::tuple{"tensor", cut.tensor(), run.mesh().tensor()},
        {"spatial", cut.spatial(), run.mesh().spatial()},
        {"context", ContextSlices(cut), ContextRanks(run.mesh())}}) {
    // By default the cut is the mesh's size, whose error has been reported already.
    if (!has_sound_mesh && slices == ranks) continue;
    if (!errors.Check(CheckRange(absl::StrCat("cut.", axis), slices, 1, kMaxSlices))) continue;
    if (slices >= ranks || !has_sound_mesh) continue;
    errors.Add("mesh.", axis, " is ", ranks, ", but cut.", axis, " ", slices,
               " leaves a rank without a tile; use a mesh.", axis, " from 1 to ", slices,
               ", or, in a new job or a fork, a larger cut");
  }
  if (cut.spatial() > 1 && ContextSlices(cut) > 1)
    errors.Add("cut.spatial and cut.context both cut the samples; use context for tokens, and ",
               "spatial for images and volumes");
  if (cut.has_spatial_dim() && cut.spatial_dim() < 2) {
    errors.Add("cut.spatial_dim is ", cut.spatial_dim(),
               "; dims 0 and 1 are the batch and the channels, so use 2 or more");
  }
  return errors.status();
}

// The batch size and the mesh must each be sound. Only the first conflict between them and the cut
// is returned, since its fix changes what the others should be.
absl::Status CheckDataCut(const v1::JobSpec& run) {
  const auto ranks = static_cast<int>(DataRanks(run.mesh()));
  const int tiles = run.cut().data();
  const std::string axes =
      absl::StrCat("mesh.replicate × mesh.shard", run.mesh().has_expert() ? " × mesh.expert" : "",
                   " is ", ranks);
  if (ranks > run.batch_size()) {
    return BadInput(axes, ", and each of those ranks needs a sample, but batch_size is ",
                    run.batch_size(), "; use 1 to ", run.batch_size(),
                    " ranks, or, in a new job or a fork, a larger batch");
  }
  std::string cut = absl::StrCat("cut.data ", tiles);
  if (run.has_micro_batch_size()) {
    RETURN_IF_ERROR(CheckRange("micro_batch_size", run.micro_batch_size(), 1, run.batch_size()));
    absl::StrAppend(&cut, " (micro_batch_size ", run.micro_batch_size(), ")");
    if (tiles != MicroBatchCount(run)) {
      return BadInput(cut, ": the two disagree for batch_size ", run.batch_size(), "; keep one");
    }
  }
  const std::string fix =
      absl::StrCat("use a cut.data from ", ranks, " to ", std::min(run.batch_size(), kMaxRanks));
  if (tiles > run.batch_size())
    return BadInput(cut, " leaves a tile empty, as batch_size is ", run.batch_size(), "; ", fix);
  if (tiles > kMaxRanks)
    return BadInput(cut, " is above the limit of ", kMaxRanks, " micro-batches a step; ", fix);
  if (tiles < ranks) {
    return BadInput(cut, " leaves a rank without a tile, as ", axes, "; use at most ", tiles,
                    " of those ranks, or, in a new job or a fork, ", fix);
  }
  return absl::OkStatus();
}

absl::Status CheckBatchMeshAndCut(const v1::JobSpec& run) {
  Errors errors;
  const bool has_sound_batch = errors.Check(CheckBatchSize(run));
  const bool has_sound_mesh = errors.Check(CheckMeshSizes(run.mesh()));
  if (has_sound_batch && has_sound_mesh) errors.Check(CheckDataCut(run));
  errors.Check(CheckModelCuts(run, has_sound_mesh));
  return errors.status();
}

absl::Status CheckProfile(const v1::JobSpec& run) {
  const auto& steps = run.profile().steps();
  if (steps.size() != 2 || steps[0] < 1 || steps[1] < steps[0]) {
    return BadInput("profile.steps must be the first step and the last, as in [3, 5], but is [",
                    absl::StrJoin(steps, ", "), "]");
  }
  if (run.steps() < 1 || steps[0] <= run.steps()) return absl::OkStatus();
  return BadInput("profile.steps begins after the job's ", run.steps(), " steps, at step ",
                  steps[0]);
}

absl::Status CheckRecovery(const v1::JobSpec& run) {
  constexpr int kMostKept = 100'000;
  constexpr int kMostAttempts = 1'000'000;
  Errors errors;
  if (run.checkpoint().has_every())
    errors.Check(CheckRange("checkpoint.every", run.checkpoint().every(), 1, kMaxSteps));
  errors.Check(CheckRange("checkpoint.keep", CheckpointsToKeep(run), 1, kMostKept));
  if (run.checkpoint().keep_best() && !run.has_validation())
    errors.Add("checkpoint.keep_best goes by the validation loss; give validation.data");
  errors.Check(CheckRange("max_attempts", MaxAttempts(run), 1, kMostAttempts));
  if (run.has_profile()) errors.Check(CheckProfile(run));
  if (run.cuda_graphs() && (run.device() != v1::CUDA || run.mesh().pipeline() > 1))
    errors.Add("cuda_graphs needs `device: cuda`, and a mesh with no pipeline");
  errors.Check(CheckRange("priority", run.priority(), kLeastPriority, -kLeastPriority));
  if (StepTimeout(run) < absl::Seconds(1) || StepTimeout(run) > absl::Hours(24)) {
    errors.Add("step_timeout is ", absl::FormatDuration(StepTimeout(run)),
               "; it must be from 1s to 24h");
  }
  if (run.has_audit()) errors.Check(CheckRange("audit.every", run.audit().every(), 1, kMaxSteps));
  for (const auto& [axis, size] : AxesOf(WithAllAxes(run.min_mesh())))
    errors.Check(CheckRange("min_mesh." + axis, size, 1, kMaxRanks));
  return errors.status();
}

absl::Status CheckInputPaths(const v1::JobSpec& run) {
  Errors errors;
  if (run.model().has_weights() && !run.model().weights().has_from())
    errors.Add("model.weights.from is empty; give a path");
  for (const InputPath& input : InputPaths(run)) {
    if (input.path.empty()) errors.Add(input.field, " is empty; give a path");
    errors.Check(Within(input.field, CheckRootPath(input.path)));
  }
  return errors.status();
}

// The validation data inherits settings from the training data, and with them their errors. This
// returns all errors but those inherited ones.
absl::Status WithoutInherited(const Errors& errors) {
  Errors own;
  for (const std::string& message : errors.messages()) {
    const std::string of_training = absl::StrReplaceAll(message, {{"validation.data", "data"}});
    if (of_training == message || !errors.Has(of_training)) own.Add(message);
  }
  return own.status();
}

}  // namespace

void FillDefaults(v1::JobSpec& run) {
  if (!run.sharding()) run.set_sharding(v1::JobSpec::PARAMETERS);
  if (!run.precision()) run.set_precision(v1::JobSpec::FP32);
  if (!run.reduction()) run.set_reduction(v1::JobSpec::ORDERED);
  if (run.arithmetic()) SetArithmetic(run.arithmetic(), run);
  if (!run.data().has_shuffle()) run.mutable_data()->set_shuffle(true);
  if (run.model().has_llama() || run.model().has_gpt2()) {
    run.mutable_model()->set_init(v1::Model::RANDOM);
  }
  if (run.has_validation()) {
    FillValidationDefaults(run.data(), *run.mutable_validation()->mutable_data());
  }
  FillOptimizerDefaults(*run.mutable_optimizer());
  FillVisionDefaults(run);
  FillTuningDefaults(run);
  if (!run.has_reshard_after_forward()) run.set_reshard_after_forward(true);
  if (!run.has_prefetch()) run.set_prefetch(true);
  if (!run.has_broadcast_buffers()) run.set_broadcast_buffers(run.batch_norm().broadcast_buffers());

  const v1::MeshShape& mesh = *run.mutable_mesh() = WithAllAxes(run.mesh());
  if (!run.cut().has_tensor()) run.mutable_cut()->set_tensor(mesh.tensor());
  if (!run.cut().has_spatial()) run.mutable_cut()->set_spatial(mesh.spatial());
  if (!run.cut().has_context()) run.mutable_cut()->set_context(ContextRanks(mesh));
  // With more ranks than slices, the field stays for CheckRun to refuse.
  if (run.cut().context() == 1 && !mesh.has_context()) run.mutable_cut()->clear_context();
  if (!run.cut().has_spatial_dim() && run.cut().spatial() > 1)
    run.mutable_cut()->set_spatial_dim(2);
  if (!run.cut().has_data() && run.micro_batch_size() > 0) {
    run.mutable_cut()->set_data(MicroBatchCount(run));
  }
}

absl::Status CheckRun(const v1::JobSpec& run) {
  // The other rules would misread a value that this release does not know.
  RETURN_IF_ERROR(CheckEnumValues(run));
  Errors errors;
  errors.Check(CheckModel(run.model()));
  const bool has_sound_loss = IsKindClear(run.model()) && errors.Check(CheckLoss(run));
  errors.Check(CheckBatchNorm(run));
  errors.Check(CheckData("data", run.data(), run.model()));
  if (run.has_validation()) errors.Check(CheckValidation(run));
  errors.Check(has_sound_loss ? CheckVision(run) : CheckImagesAlone(run));
  errors.Check(CheckOptimizer(run.optimizer()));
  errors.Check(CheckLength(run));
  errors.Check(CheckSchedule(run.optimizer().schedule(), run.steps()));
  errors.Check(CheckBatchMeshAndCut(run));
  if (run.has_threads()) errors.Check(CheckRange("threads", run.threads(), 1, kMaxThreads));
  if (const std::string setting = SettingAgainstPortable(run); IsPortable(run) && !setting.empty())
    errors.Add("arithmetic: portable does not work with ", setting, "; remove one of the two");
  errors.Check(CheckRange("bucket_size", run.bucket_size(), 0, INT32_MAX));
  errors.Check(CheckRecovery(run));
  errors.Check(CheckInputPaths(run));
  return WithoutInherited(errors);
}

int CheckpointsToKeep(const v1::JobSpec& run) {
  return run.checkpoint().has_keep() ? run.checkpoint().keep() : 2;
}

int MaxAttempts(const v1::JobSpec& run) { return run.has_max_attempts() ? run.max_attempts() : 5; }

absl::Duration StepTimeout(const v1::JobSpec& run) {
  return run.has_step_timeout() ? FromProto(run.step_timeout()) : absl::Minutes(10);
}

int Slowdown(const v1::MeshShape& from, const v1::MeshShape& to) {
  const auto ratio = [](int64_t before, int64_t after) {
    return static_cast<int>((before + after - 1) / after);
  };
  return ratio(DataRanks(from), DataRanks(to)) * ratio(from.tensor(), to.tensor()) *
         ratio(SampleRanks(from), SampleRanks(to)) * ratio(from.pipeline(), to.pipeline());
}

v1::JobSpec WithoutInitialWeights(v1::JobSpec run) {
  if (run.model().has_lora() || run.loss().has_dpo()) return run;
  v1::Model& model = *run.mutable_model();
  if (model.has_hugging_face() || model.has_exported()) model.set_init(v1::Model::RANDOM);
  // With `all_buffers` the weights may give constants, which a checkpoint leaves out.
  if (!model.weights().all_buffers()) model.clear_weights();
  return run;
}

v1::JobSpec InProbe(v1::JobSpec run) {
  ClearFields(v1::FieldRole::MEASUREMENT, run);
  run.clear_cuda_graphs();
  return run;
}

v1::MeshShape MinMesh(const v1::JobSpec& run) {
  const bool depends_on_mesh = run.reduction() == v1::JobSpec::NATIVE;
  return WithAllAxes(depends_on_mesh && !run.has_min_mesh() ? run.mesh() : run.min_mesh());
}

v1::MeshShape WithAllAxes(v1::MeshShape mesh) {
  if (!mesh.has_pipeline()) mesh.set_pipeline(1);
  if (!mesh.has_replicate()) mesh.set_replicate(1);
  if (!mesh.has_shard()) mesh.set_shard(1);
  if (!mesh.has_tensor()) mesh.set_tensor(1);
  if (!mesh.has_spatial()) mesh.set_spatial(1);
  if (mesh.expert() == 1) mesh.clear_expert();
  if (mesh.context() == 1) mesh.clear_context();
  return mesh;
}

std::vector<std::pair<std::string, int>> AxesOf(const v1::MeshShape& mesh) {
  return {{"pipeline", mesh.pipeline()},  {"replicate", mesh.replicate()},
          {"shard", mesh.shard()},        {"expert", ExpertRanks(mesh)},
          {"tensor", mesh.tensor()},      {"spatial", mesh.spatial()},
          {"context", ContextRanks(mesh)}};
}

std::string PrecisionText(v1::JobSpec::Precision precision) {
  return absl::AsciiStrToLower(v1::JobSpec::Precision_Name(precision));
}

std::string CutText(const v1::Cut& cut) {
  return absl::StrCat(
      "cut.data ", cut.data(), cut.tensor() > 1 ? absl::StrCat(", cut.tensor ", cut.tensor()) : "",
      cut.spatial() > 1
          ? absl::StrCat(", cut.spatial ", cut.spatial(), " on dim ", cut.spatial_dim())
          : "",
      ContextSlices(cut) > 1 ? absl::StrCat(", cut.context ", cut.context()) : "");
}

int RankCount(const v1::MeshShape& mesh) {
  return mesh.pipeline() * static_cast<int>(DataRanks(mesh)) * mesh.tensor() * SampleRanks(mesh);
}

std::string MeshText(const v1::MeshShape& mesh) {
  std::vector<std::string> axes;
  for (const auto& [axis, size] : AxesOf(mesh)) {
    if (size > 1) axes.push_back(absl::StrCat(axis, "=", size));
  }
  return axes.empty() ? "1 rank" : absl::StrJoin(axes, ",");
}

std::set<std::string> DataRoots(const v1::JobSpec& run) {
  std::set<std::string> roots;
  for (const InputPath& input : InputPaths(run)) {
    if (const std::optional<RootPath> place = AsRootPath(input.path)) roots.insert(place->root);
  }
  return roots;
}

}  // namespace lockstep
