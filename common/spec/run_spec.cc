#include "common/spec/run_spec.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/proto_time.h"
#include "common/spec/names.h"
#include "common/spec/vision_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int kMaxRanks = 1 << 16;
constexpr int kMaxThreads = 1024;
constexpr int kMaxBatchSize = 1 << 24;
constexpr int kMaxSequenceLength = 1 << 24;

int MicroBatchCount(const v1::JobSpec& run) {
  return (run.batch_size() - 1) / run.micro_batch_size() + 1;
}

absl::Status CheckModel(const v1::Model& model) {
  if ((model.source_case() == v1::Model::SOURCE_NOT_SET) == model.layers().empty()) {
    return BadInput(
        "model needs exactly one of hugging_face, exported, llama, gpt2, regnet and layers");
  }
  if ((!model.layers().empty() || model.has_regnet()) && model.has_config()) {
    return BadInput("model.config does not apply to model.layers or model.regnet; remove it");
  }
  if (model.has_exported() && (model.has_init() || model.has_config())) {
    return BadInput(model.has_init() ? "model.init" : "model.config",
                    " does not apply to model.exported; remove it, and export the model you want");
  }
  return absl::OkStatus();
}

absl::Status CheckLoss(const v1::JobSpec& run) {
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
  if (norm.has_group_size() && !norm.sync())
    return BadInput("batch_norm.group_size has no effect without `sync: true`");
  if (norm.has_broadcast_buffers() && norm.broadcast_buffers() != run.broadcast_buffers())
    return BadInput("broadcast_buffers and batch_norm.broadcast_buffers disagree; keep one");
  return CheckRange("batch_norm.group_size", norm.group_size(), 0, INT32_MAX);
}

absl::Status CheckSynthetic(const std::string& field, const v1::Data& data,
                            const v1::Model& model) {
  if (model.layers().empty() && !model.has_regnet())
    return BadInput(field, " applies only to model.layers and model.regnet");
  if (data.has_sequence_length()) return BadInput(field, " takes no sequence_length; remove it");
  RETURN_IF_ERROR(CheckRange(field + ".samples", data.synthetic().samples(), 1, kMaxSteps));
  int64_t elements = 1;
  for (const int size : data.synthetic().shape()) {
    RETURN_IF_ERROR(
        CheckRange("a size in " + field + ".shape", size, 1, (int64_t{1} << 32) / elements));
    elements *= size;
  }
  return absl::OkStatus();
}

absl::Status CheckData(const std::string& field, const v1::Data& data, const v1::Model& model) {
  if (data.source_case() == v1::Data::SOURCE_NOT_SET) {
    return BadInput(field, " is missing; give one of ", field,
                    ".tokens, .tensors, .text, .images and .synthetic");
  }
  if (data.has_tokenizer() && !data.has_text()) {
    return BadInput(field, ".tokenizer applies only to ", field, ".text; remove it");
  }
  if (data.has_field() && !IsJsonLines(data.text())) {
    return BadInput(field, ".field applies only to a text file named *.jsonl or *.ndjson");
  }
  if (data.has_text() && data.tokenizer() != v1::Data::BYTES && !model.has_hugging_face()) {
    return BadInput(field, ".text needs `tokenizer: bytes`, since only a model.hugging_face ",
                    "folder brings a tokenizer");
  }
  if (data.has_synthetic()) return CheckSynthetic(field + ".synthetic", data, model);
  if (data.has_tensors() || data.has_images()) {
    if (!data.has_sequence_length()) return absl::OkStatus();
    return BadInput(field, ".sequence_length does not apply to ", field,
                    ".tensors or .images, whose rows have a size of their own; remove it");
  }
  if (!data.has_sequence_length()) {
    return BadInput(field, ".sequence_length is missing; give the number of tokens in a sample");
  }
  return CheckRange(field + ".sequence_length", data.sequence_length(), 2, kMaxSequenceLength);
}

absl::Status CheckValidation(const v1::JobSpec& run) {
  const v1::Validation& validation = run.validation();
  if (validation.data().has_shuffle()) {
    return BadInput(
        "validation.data.shuffle has no effect, as each sample is used once; remove it");
  }
  if (validation.has_every()) {
    RETURN_IF_ERROR(CheckRange("validation.every", validation.every(), 1, kMaxSteps));
  }
  return CheckData("validation.data", validation.data(), run.model());
}

absl::Status CheckLength(const v1::JobSpec& run) {
  if (run.has_steps()) return CheckRange("steps", run.steps(), 1, kMaxSteps);
  if (!run.has_epochs()) return BadInput("steps is missing; give steps or epochs");
  if (std::isfinite(run.epochs()) && run.epochs() > 0) return absl::OkStatus();
  return BadInput("epochs is ", run.epochs(), "; it must be above 0");
}

absl::Status CheckAdamW(const v1::Optimizer::AdamW& adamw) {
  RETURN_IF_ERROR(CheckNotNegative("optimizer.adamw.lr", adamw.lr()));
  RETURN_IF_ERROR(CheckNotNegative("optimizer.adamw.eps", adamw.eps()));
  RETURN_IF_ERROR(CheckNotNegative("optimizer.adamw.weight_decay", adamw.weight_decay()));
  const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
  if (adamw.betas_size() != 2 || !std::ranges::all_of(adamw.betas(), is_beta)) {
    return BadInput("optimizer.adamw.betas must be two numbers in [0, 1), such as [0.9, 0.999]");
  }
  return absl::OkStatus();
}

absl::Status CheckSgd(const v1::Optimizer::Sgd& sgd) {
  RETURN_IF_ERROR(CheckNotNegative("optimizer.sgd.lr", sgd.lr()));
  RETURN_IF_ERROR(CheckNotNegative("optimizer.sgd.momentum", sgd.momentum()));
  RETURN_IF_ERROR(CheckNotNegative("optimizer.sgd.dampening", sgd.dampening()));
  RETURN_IF_ERROR(CheckNotNegative("optimizer.sgd.weight_decay", sgd.weight_decay()));
  if (sgd.nesterov() && (sgd.momentum() == 0 || sgd.dampening() != 0)) {
    return BadInput("optimizer.sgd.nesterov needs a momentum above 0 and no dampening");
  }
  if (sgd.dampening() != 0 && sgd.momentum() == 0) {
    return BadInput("optimizer.sgd.dampening has no effect without a momentum above 0");
  }
  return absl::OkStatus();
}

absl::Status CheckSchedule(const v1::Optimizer::Schedule& schedule) {
  RETURN_IF_ERROR(
      CheckRange("optimizer.schedule.warmup_steps", schedule.warmup_steps(), 0, kMaxSteps));
  if (schedule.decay() != v1::Optimizer::Schedule::LINEAR &&
      schedule.decay() != v1::Optimizer::Schedule::COSINE) {
    if (!schedule.has_min_lr_ratio() && !schedule.has_total_steps()) return absl::OkStatus();
    return BadInput("optimizer.schedule: min_lr_ratio and total_steps have no effect without a ",
                    "decay; give `decay: linear` or `decay: cosine`");
  }
  if (!(schedule.min_lr_ratio() >= 0 && schedule.min_lr_ratio() <= 1)) {
    return BadInput("optimizer.schedule.min_lr_ratio is ", schedule.min_lr_ratio(),
                    "; it must be from 0 to 1");
  }
  if (!schedule.has_total_steps()) return absl::OkStatus();
  return CheckRange("optimizer.schedule.total_steps", schedule.total_steps(),
                    schedule.warmup_steps() + 1, kMaxSteps);
}

absl::Status CheckGroup(const std::string& field, const v1::Optimizer::Group& group) {
  if (group.match().empty()) return BadInput(field, ".match is missing; give a list of globs");
  if (group.frozen() &&
      (group.has_frozen_steps() || group.has_lr_scale() || group.has_weight_decay())) {
    return BadInput(field, " is frozen, so its other settings have no effect; remove them");
  }
  RETURN_IF_ERROR(CheckNotNegative(field + ".weight_decay", group.weight_decay()));
  RETURN_IF_ERROR(CheckNotNegative(field + ".lr_scale", group.lr_scale()));
  return CheckRange(field + ".frozen_steps", group.frozen_steps(), 0, kMaxSteps);
}

absl::Status CheckOptimizer(const v1::Optimizer& optimizer) {
  RETURN_IF_ERROR(CheckSchedule(optimizer.schedule()));
  for (int i = 0; i < optimizer.groups_size(); ++i) {
    RETURN_IF_ERROR(CheckGroup(absl::StrCat("optimizer.groups[", i, "]"), optimizer.groups(i)));
  }
  if (optimizer.has_clip_norm() && !(optimizer.clip_norm() > 0)) {
    return BadInput("optimizer.clip_norm is ", optimizer.clip_norm(),
                    "; it must be above 0, or left out for no clipping");
  }
  if (optimizer.has_larc()) {
    if (optimizer.has_adamw()) return BadInput("optimizer.larc works only with optimizer.sgd");
    RETURN_IF_ERROR(
        CheckPositive("optimizer.larc.trust_coefficient", optimizer.larc().trust_coefficient()));
    RETURN_IF_ERROR(CheckNotNegative("optimizer.larc.eps", optimizer.larc().eps()));
  }
  if (optimizer.has_adamw()) return CheckAdamW(optimizer.adamw());
  if (optimizer.has_sgd()) return CheckSgd(optimizer.sgd());
  return BadInput("optimizer is missing; give optimizer.adamw or optimizer.sgd");
}

absl::Status CheckMeshSizes(const v1::MeshShape& mesh) {
  int room = kMaxRanks;
  for (const auto& [axis, size] : AxesOf(mesh)) {
    RETURN_IF_ERROR(CheckRange("mesh." + axis, size, 1, room));
    room /= size;
  }
  return absl::OkStatus();
}

absl::Status CheckModelCuts(const v1::JobSpec& run) {
  constexpr int kMaxSlices = 1024;
  const v1::Cut& cut = run.cut();
  for (const auto& [axis, slices, ranks] : {std::tuple{"tensor", cut.tensor(), run.mesh().tensor()},
                                            {"spatial", cut.spatial(), run.mesh().spatial()}}) {
    RETURN_IF_ERROR(CheckRange(absl::StrCat("cut.", axis), slices, 1, kMaxSlices));
    if (slices >= ranks) continue;
    return BadInput("mesh.", axis, " is ", ranks, ", but cut.", axis, " ", slices,
                    " leaves a rank without a tile; use a mesh.", axis, " from 1 to ", slices,
                    ", or, in a new job, a larger cut");
  }
  if (cut.has_spatial_dim() && cut.spatial_dim() < 2) {
    return BadInput("cut.spatial_dim is ", cut.spatial_dim(),
                    "; dims 0 and 1 are the batch and the channels, so use 2 or more");
  }
  return absl::OkStatus();
}

absl::Status CheckMeshAndCut(const v1::JobSpec& run) {
  RETURN_IF_ERROR(CheckMeshSizes(run.mesh()));
  RETURN_IF_ERROR(CheckModelCuts(run));
  const int ranks = run.mesh().replicate() * run.mesh().shard();
  const int tiles = run.cut().data();
  const std::string axes = absl::StrCat("mesh.replicate × mesh.shard is ", ranks);
  if (ranks > run.batch_size()) {
    return BadInput(axes, ", and each of those ranks needs a sample, but batch_size is ",
                    run.batch_size(), "; use 1 to ", run.batch_size(),
                    " ranks, or, in a new job, a larger batch");
  }
  std::string cut = absl::StrCat("cut.data ", tiles);
  if (run.has_micro_batch_size()) {
    RETURN_IF_ERROR(CheckRange("micro_batch_size", run.micro_batch_size(), 1, run.batch_size()));
    absl::StrAppend(&cut, " (micro_batch_size ", run.micro_batch_size(), ")");
    if (tiles != MicroBatchCount(run)) {
      return BadInput(cut, ": the two disagree for batch_size ", run.batch_size(), "; keep one");
    }
  }
  const std::string fix = absl::StrCat("use a cut.data from ", ranks, " to ", run.batch_size());
  if (tiles > run.batch_size())
    return BadInput(cut, " leaves a tile empty, as batch_size is ", run.batch_size(), "; ", fix);
  if (tiles < ranks) {
    return BadInput(cut, " leaves a rank without a tile, as ", axes, "; use at most ", tiles,
                    " of those ranks, or, in a new job, ", fix);
  }
  return absl::OkStatus();
}

absl::Status CheckRecovery(const v1::JobSpec& run) {
  constexpr int kMostKept = 100'000;
  constexpr int kMostAttempts = 1'000'000;
  if (run.checkpoint().has_every())
    RETURN_IF_ERROR(CheckRange("checkpoint.every", run.checkpoint().every(), 1, kMaxSteps));
  RETURN_IF_ERROR(CheckRange("checkpoint.keep", CheckpointsToKeep(run), 1, kMostKept));
  RETURN_IF_ERROR(CheckRange("max_attempts", MaxAttempts(run), 1, kMostAttempts));
  if (const auto& steps = run.profile().steps();
      run.has_profile() && (steps.size() != 2 || steps[0] < 1 || steps[1] < steps[0]))
    return BadInput("profile.steps must be the first step and the last, as in [3, 5]");
  if (run.has_profile() && run.has_steps() && run.profile().steps(0) > run.steps())
    return BadInput("profile.steps begins after the job's ", run.steps(), " steps");
  if (run.cuda_graphs() && (run.device() != v1::CUDA || run.mesh().pipeline() > 1))
    return BadInput("cuda_graphs needs `device: cuda`, and a mesh with no pipeline");
  RETURN_IF_ERROR(CheckRange("priority", run.priority(), kLeastPriority, -kLeastPriority));
  if (StepTimeout(run) < absl::Seconds(1) || StepTimeout(run) > absl::Hours(24)) {
    return BadInput("step_timeout is ", absl::FormatDuration(StepTimeout(run)),
                    "; it must be from 1s to 24h");
  }
  if (run.has_audit())
    RETURN_IF_ERROR(CheckRange("audit.every", run.audit().every(), 1, kMaxSteps));
  for (const auto& [axis, size] : AxesOf(MinMesh(run)))
    RETURN_IF_ERROR(CheckRange("min_mesh." + axis, size, 1, kMaxRanks));
  return absl::OkStatus();
}

absl::Status CheckInputPaths(const v1::JobSpec& run) {
  if (run.model().has_weights() && !run.model().weights().has_from())
    return BadInput("model.weights.from is empty; give a path");
  for (const InputPath& input : InputPaths(run)) {
    if (input.path.empty()) return BadInput(input.field, " is empty; give a path");
    RETURN_IF_ERROR(Within(input.field, CheckRootPath(input.path)));
  }
  return absl::OkStatus();
}

void FillOptimizerDefaults(v1::Optimizer& optimizer) {
  if (optimizer.has_sgd() && !optimizer.sgd().has_lr()) optimizer.mutable_sgd()->set_lr(1e-3);
  if (optimizer.has_larc()) {
    v1::Optimizer::Larc& larc = *optimizer.mutable_larc();
    if (!larc.has_trust_coefficient()) larc.set_trust_coefficient(1e-3);
    if (!larc.has_eps()) larc.set_eps(1e-8);
  }
  if (!optimizer.has_adamw()) return;
  v1::Optimizer::AdamW& adamw = *optimizer.mutable_adamw();
  if (!adamw.has_lr()) adamw.set_lr(1e-3);
  if (!adamw.has_eps()) adamw.set_eps(1e-8);
  if (!adamw.has_weight_decay()) adamw.set_weight_decay(1e-2);
  if (adamw.betas().empty()) {
    adamw.add_betas(0.9);
    adamw.add_betas(0.999);
  }
}

void FillValidationDefaults(const v1::Data& training, v1::Data& data) {
  if (data.has_synthetic() && !data.synthetic().has_seed()) data.mutable_synthetic()->set_seed(1);
  if ((data.has_text() || data.has_tokens()) && !data.has_sequence_length() &&
      training.has_sequence_length()) {
    data.set_sequence_length(training.sequence_length());
  }
  if (data.has_text() && !data.has_tokenizer() && training.has_tokenizer()) {
    data.set_tokenizer(training.tokenizer());
  }
  if (IsJsonLines(data.text()) && !data.has_field() && training.has_field()) {
    data.set_field(training.field());
  }
}

}  // namespace

void FillDefaults(v1::JobSpec& run) {
  if (!run.sharding()) run.set_sharding(v1::JobSpec::PARAMETERS);
  if (!run.precision()) run.set_precision(v1::JobSpec::FP32);
  if (!run.reduction()) run.set_reduction(v1::JobSpec::ORDERED);
  if (!run.has_threads()) run.set_threads(1);
  if (!run.data().has_shuffle()) run.mutable_data()->set_shuffle(true);
  if (run.model().has_llama() || run.model().has_gpt2()) {
    run.mutable_model()->set_init(v1::Model::RANDOM);
  }
  if (run.has_validation()) {
    FillValidationDefaults(run.data(), *run.mutable_validation()->mutable_data());
  }
  FillOptimizerDefaults(*run.mutable_optimizer());
  FillVisionDefaults(run);
  if (!run.has_reshard_after_forward()) run.set_reshard_after_forward(true);
  if (!run.has_prefetch()) run.set_prefetch(true);
  if (!run.has_broadcast_buffers()) run.set_broadcast_buffers(run.batch_norm().broadcast_buffers());

  const v1::MeshShape& mesh = *run.mutable_mesh() = WithAllAxes(run.mesh());
  if (!run.cut().has_tensor()) run.mutable_cut()->set_tensor(mesh.tensor());
  if (!run.cut().has_spatial()) run.mutable_cut()->set_spatial(mesh.spatial());
  if (!run.cut().has_spatial_dim() && run.cut().spatial() > 1)
    run.mutable_cut()->set_spatial_dim(2);
  if (!run.cut().has_data() && run.micro_batch_size() > 0) {
    run.mutable_cut()->set_data(MicroBatchCount(run));
  }
}

absl::Status CheckRun(const v1::JobSpec& run) {
  RETURN_IF_ERROR(CheckEnumValues(run));
  RETURN_IF_ERROR(CheckModel(run.model()));
  RETURN_IF_ERROR(CheckRegNet(run.model()));
  RETURN_IF_ERROR(CheckLoss(run));
  RETURN_IF_ERROR(CheckBatchNorm(run));
  RETURN_IF_ERROR(CheckData("data", run.data(), run.model()));
  if (run.has_validation()) RETURN_IF_ERROR(CheckValidation(run));
  RETURN_IF_ERROR(CheckOptimizer(run.optimizer()));
  RETURN_IF_ERROR(CheckLength(run));
  if (!run.has_batch_size()) return BadInput("batch_size is missing; give the samples per step");
  RETURN_IF_ERROR(CheckRange("batch_size", run.batch_size(), 1, kMaxBatchSize));
  RETURN_IF_ERROR(CheckRange("threads", run.threads(), 1, kMaxThreads));
  RETURN_IF_ERROR(CheckRange("bucket_size", run.bucket_size(), 0, INT32_MAX));
  RETURN_IF_ERROR(CheckVision(run));
  RETURN_IF_ERROR(CheckRecovery(run));
  RETURN_IF_ERROR(CheckInputPaths(run));
  return CheckMeshAndCut(run);
}

int CheckpointsToKeep(const v1::JobSpec& run) {
  return run.checkpoint().has_keep() ? run.checkpoint().keep() : 2;
}

int MaxAttempts(const v1::JobSpec& run) { return run.has_max_attempts() ? run.max_attempts() : 5; }

absl::Duration StepTimeout(const v1::JobSpec& run) {
  return run.has_step_timeout() ? FromProto(run.step_timeout()) : absl::Minutes(10);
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
  return mesh;
}

std::vector<std::pair<std::string, int>> AxesOf(const v1::MeshShape& mesh) {
  return {{"pipeline", mesh.pipeline()},
          {"replicate", mesh.replicate()},
          {"shard", mesh.shard()},
          {"tensor", mesh.tensor()},
          {"spatial", mesh.spatial()}};
}

std::string PrecisionText(v1::JobSpec::Precision precision) {
  return absl::AsciiStrToLower(v1::JobSpec::Precision_Name(precision));
}

std::string CutText(const v1::Cut& cut) {
  return absl::StrCat(
      "cut.data ", cut.data(), cut.tensor() > 1 ? absl::StrCat(", cut.tensor ", cut.tensor()) : "",
      cut.spatial() > 1
          ? absl::StrCat(", cut.spatial ", cut.spatial(), " on dim ", cut.spatial_dim())
          : "");
}

int RankCount(const v1::MeshShape& mesh) {
  return mesh.pipeline() * mesh.replicate() * mesh.shard() * mesh.tensor() * mesh.spatial();
}

std::string MeshText(const v1::MeshShape& mesh) {
  std::vector<std::string> axes;
  for (const auto& [axis, size] : AxesOf(mesh)) {
    if (size > 1) axes.push_back(absl::StrCat(axis, "=", size));
  }
  return axes.empty() ? "1 rank" : absl::StrJoin(axes, ",");
}

bool IsJsonLines(std::string_view path) {
  return absl::EndsWithIgnoreCase(path, ".jsonl") || absl::EndsWithIgnoreCase(path, ".ndjson");
}

std::set<std::string> DataRoots(const v1::JobSpec& run) {
  std::set<std::string> roots;
  for (const InputPath& input : InputPaths(run)) {
    if (const std::optional<RootPath> place = AsRootPath(input.path)) roots.insert(place->root);
  }
  return roots;
}

}  // namespace lockstep
