#include "worker/engine/job/task.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/spec/arithmetic.h"
#include "common/spec/data_spec.h"
#include "common/spec/run_spec.h"
#include "common/spec/vision_spec.h"
#include "common/status.h"
#include "worker/engine/data/table.h"
#include "worker/engine/graph/gpu_limits.h"
#include "worker/engine/graph/portability.h"
#include "worker/engine/job/finish_model.h"
#include "worker/engine/job/lay_out.h"
#include "worker/engine/job/load_model.h"
#include "worker/engine/job/warnings.h"
#include "worker/engine/optim/muon.h"
#include "worker/engine/optim/optimizer.h"
#include "worker/engine/partition/stages.h"

namespace lockstep {
namespace {

Deal DealOf(const v1::JobSpec& spec) {
  const int expert = ExpertRanks(spec.mesh());
  Sharding sharding = spec.sharding() == v1::JobSpec::OPTIMIZER   ? Sharding::kOptimizer
                      : spec.sharding() == v1::JobSpec::GRADIENTS ? Sharding::kGradients
                                                                  : Sharding::kParameters;
  if (expert > 1) sharding = std::max(sharding, Sharding::kGradients);
  return {spec.cut().data(), spec.mesh().replicate(), spec.mesh().shard() * expert, sharding,
          expert};
}

at::ScalarType FloatsOf(const v1::JobSpec& spec) {
  return spec.precision() == v1::JobSpec::FP64 ? at::kDouble : at::kFloat;
}

MemoryOptions MemoryOptionsOf(const v1::JobSpec& spec) {
  return {spec.recompute(),
          spec.reshard_after_forward(),
          spec.prefetch(),
          spec.has_bucket_size() ? spec.bucket_size() : INT64_MAX,
          {spec.gather_groups().begin(), spec.gather_groups().end()}};
}

// An exported model, or the tiny RegNet, may accept micro-batches of only some sizes.
absl::Status CheckTiles(const Task& task, int64_t batch, std::string_view cause) {
  const Bounds allowed = task.model.graph.inputs[0].shape[0];
  for (int tile = 0; tile < task.deal.tiles; ++tile) {
    const int64_t rows = task.RowsOf(tile, batch);
    if (rows == 0 || allowed.Contains(rows)) continue;
    const int64_t nearest = std::clamp(rows, allowed.least, allowed.most);
    return BadInput(cause, " a micro-batch of ", rows, " samples, but model.",
                    task.spec.model().has_exported() ? "exported" : "regnet", " takes ",
                    allowed.least == allowed.most ? "exactly "
                    : rows < nearest              ? "at least "
                                                  : "at most ",
                    nearest,
                    !task.spec.model().has_exported() ? "; "
                    : allowed.least == allowed.most
                        ? "; export it with a dynamic batch, or "
                        : "; export it with an example of that many rows, or ",
                    "make every micro-batch that size");
  }
  return absl::OkStatus();
}

absl::StatusOr<Samples> DrawSamples(const std::string& field, const v1::Data::Synthetic& spec,
                                    const Model& model) {
  const std::vector<Input>& inputs = model.graph.inputs;
  std::vector<int64_t> shape(spec.shape().begin(), spec.shape().end());
  const NamedOutput* prediction = model.graph.FindOutput(kPredictionOutput);
  if (prediction == nullptr) {
    // Such a model takes no target, and each of its inputs has a fixed shape.
    std::vector<std::vector<int64_t>> shapes(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (const Bounds& size : std::span(inputs[i].shape).subspan(1))
        shapes[i].push_back(size.least);
    }
    if (!shape.empty() && shape != shapes[0])
      return BadInput(field, ".synthetic.shape must be ", ShapeText(shapes[0]),
                      " for this model; leave it out");
    return Samples::Synthetic(spec.samples(), spec.seed(), inputs, shapes);
  }
  if (shape.size() + 1 != inputs[0].shape.size()) {
    return BadInput(field, ".synthetic.shape has ", shape.size(),
                    " sizes, but the model takes the channels and ", inputs[0].shape.size() - 2,
                    " spatial sizes");
  }
  const Samples alone = Samples::Synthetic(1, 0, {inputs[0]}, {shape});
  const at::Tensor output = model.ShapesFor(alone.Shapes(1))[prediction->value].toTensor();
  return Samples::Synthetic(spec.samples(), spec.seed(), inputs,
                            {shape, output.sizes().slice(inputs[1].is_label ? 2 : 1).vec()});
}

TextSource SourceFor(const v1::Data& data, const v1::JobSpec& run, const Model& model) {
  TextSource source = {data, TokenizerFolder(data, run.model()), Bounds(), model.end_token};
  source.wants_pairs = run.loss().has_dpo();
  // The client makes sure of that before it gives a class's graph `position_ids`.
  source.separates_documents = ReadsDocuments(model.graph);
  source.takes_any_length = model.transformers_class || model.size_conditions.empty();
  if (model.transformers_class) {
    source.labels = model.transformers_class->labels;
    source.pad_token = model.transformers_class->pad_token;
  }
  return source;
}

absl::StatusOr<Samples> OpenImages(const v1::Data& spec, const Task& task, const Inputs& inputs) {
  const std::vector<std::string> labels = SourceFor(spec, task.spec, task.model).labels;
  ASSIGN_OR_RETURN(const auto images, Images::Open(spec, inputs, labels));
  const Images* training = task.samples.images();
  if (training != nullptr && training->classes() != images->classes()) {
    std::vector<std::string> odd;
    std::ranges::set_symmetric_difference(training->classes(), images->classes(),
                                          std::back_inserter(odd));
    return BadInput("it must have the same folders of classes as data.images, but only one of the ",
                    "two has ", BoundedList(odd));
  }
  return Samples::OfImages(spec, images, task.model.graph.inputs);
}

absl::StatusOr<Samples> OpenData(const std::string& field, const v1::Data& data, const Task& task,
                                 const Inputs& inputs, const TextWork& work) {
  if (data.has_images()) return Within(field + ".images", OpenImages(data, task, inputs));
  if (data.has_synthetic()) return DrawSamples(field, data.synthetic(), task.model);
  return Samples::Open(field, SourceFor(data, task.spec, task.model), task.model.graph.inputs,
                       inputs, work);
}

absl::Status OpenTrainingData(Task& task, const Inputs& inputs, const TextWork& work) {
  const int64_t batch = task.spec.batch_size();
  absl::StatusOr<Samples> samples = OpenData("data", task.spec.data(), task, inputs, work);
  if (samples.ok()) task.samples = *samples;
  return AllErrors(
      {samples.status(),
       CheckTiles(task, batch,
                  absl::StrCat("batch_size ", batch, " and cut.data ", task.deal.tiles, " give"))});
}

// Names find their place in the model's head, and numbers keep theirs. So in a mix of the two, one
// number could mean two classes.
absl::Status CheckLabelsAreAlike(const Samples& training, const Samples& held_out) {
  const std::optional<bool> one = training.has_label_names();
  const std::optional<bool> other = held_out.has_label_names();
  if (!one || !other || one == other) return absl::OkStatus();
  return BadInput("validation.data: the labels of ",
                  (*one ? training : held_out).sources()[0].path(),
                  " have names, and those of the other data are plain numbers; give both sets "
                  "names, or both numbers");
}

absl::Status OpenValidationData(Task& task, const Inputs& inputs, const TextWork& work) {
  const v1::Data& data = task.spec.validation().data();
  ASSIGN_OR_RETURN(task.validation, OpenData("validation.data", data, task, inputs, work));
  RETURN_IF_ERROR(CheckLabelsAreAlike(task.samples, *task.validation));
  // A check tokenises only the start of a text, and so does not know its samples.
  if (data.has_text() && work.kind == TextWork::kCheck) return absl::OkStatus();
  const int64_t samples = task.validation->size();
  return CheckTiles(task, samples % task.spec.batch_size(),
                    absl::StrCat("validation.data has ", samples, " samples, which leaves"));
}

absl::Status CheckBatchNorms(const Task& task) {
  const bool syncs = task.cut.sync_group.has_value();
  const bool sees_one_row = task.RowsOf(task.deal.tiles - 1, task.spec.batch_size()) == 1;
  const int group = task.cut.sync_group.value_or(1);
  const bool ends_alone = task.deal.tiles == 1 || (group > 0 && (task.deal.tiles - 1) % group == 0);
  bool has_any = false;
  Values shapes = task.shapes;
  for (const Node& node : task.model.graph.nodes) {
    if (!IsTrainingBatchNorm(node)) continue;
    has_any = true;
    if (syncs && node.op.traits().decomposition != OperatorTraits::Decomposition::kBatchNorm)
      return BadInput("batch_norm.sync cannot reach ", Describe(node),
                      "; export the model without decompositions");
    if (!sees_one_row || !ends_alone) continue;
    if (shapes.empty()) shapes = task.model.ShapesFor(task.samples.Shapes(2));
    const at::Tensor& input = shapes[node.arguments[0].value].toTensor();
    if (input.numel() / input.size(1) ==
        shapes[task.model.graph.inputs[0].value].toTensor().size(0)) {
      return BadInput(Describe(node),
                      " would see one value of each channel; give each micro-batch two samples",
                      task.deal.tiles > 1 ? ", or use batch_norm.sync over all micro-batches" : "");
    }
  }
  return syncs && !has_any ? BadInput(
                                 "batch_norm.sync has no effect, as the model has no batch norm in "
                                 "training mode; remove it")
                           : absl::OkStatus();
}

// This looks at the graph before it is partitioned, so the choice is the same for every mesh and
// cut.
absl::Status ChooseArithmetic(Task& task) {
  if (task.spec.arithmetic() == v1::JobSpec::VENDOR) return absl::OkStatus();
  std::string& why = task.why_not_portable;
  if (const std::string setting = SettingAgainstPortable(task.spec); !setting.empty()) {
    why = "it has " + setting;
  } else if (const std::string node =
                 WhatIsNotPortable(task.model.graph, task.model.recorded_shapes);
             !node.empty()) {
    why = node + " has no portable kernel";
  }
  if (IsPortable(task.spec) && !why.empty())
    return BadInput("arithmetic is portable, but ", why, "; give `arithmetic: vendor`");
  // A plan must not fix the device, which the coordinator may yet choose.
  if (why.empty()) task.spec.set_arithmetic(v1::JobSpec::PORTABLE);
  if (!why.empty()) SetArithmetic(v1::JobSpec::VENDOR, task.spec);
  return absl::OkStatus();
}

absl::Status CheckGpuLimits(const Task& task) {
  if (task.spec.device() != v1::CUDA) return absl::OkStatus();
  if (const std::string what = WhyNotOnGpu(task.model.graph); !what.empty())
    return BadInput("device: cuda has no deterministic kernel for ", what,
                    "; write it with other operators, or use device: cpu");
  if (!task.spec.cuda_graphs()) return absl::OkStatus();
  const std::string cause =
      WhyNoCudaGraph(task.model.graph, task.model.ShapesFor(task.samples.Shapes(task.FirstRow(1))));
  return cause.empty() ? absl::OkStatus()
                       : BadInput("cuda_graphs: ", cause, "; remove cuda_graphs, or that operator");
}

}  // namespace

int64_t Task::FirstRow(int tile, int64_t rows) const {
  if (!spec.loss().whole_batch()) return std::min(FirstRow(tile), rows);
  return rows >= deal.tiles ? PartStart(rows, deal.tiles, tile) : tile == 0 ? 0 : rows;
}

absl::StatusOr<Part> Task::PartAt(PerAxis<int> coordinates, const Values& tile_shapes,
                                  int expert) const {
  return Partition(
      model, tile_shapes, cut,
      {PartOf(cut.slices[kTensorCut], spec.mesh().tensor(), coordinates[kTensorCut]),
       PartOf(cut.slices[kSpatialCut], SampleRanks(spec.mesh()), coordinates[kSpatialCut])},
      {deal.expert, expert});
}

int64_t Task::OptimizerSlots(int index) const {
  const auto& own = rules[index].update;
  return std::ssize(own != nullptr ? own->StateNames() : Optimizer::StateNames(spec.optimizer()));
}

int64_t Task::CheckpointBytes() const {
  if (spec.has_recorded()) return 0;
  int64_t bytes = 0;
  for (int index = 0; index < std::ssize(model.graph.state); ++index) {
    const State& state = model.graph.state[index];
    const int64_t copies = !NeedsCheckpoint(state)         ? 0
                           : state.role == State::kWritten ? deal.tiles
                           : state.requires_grad           ? 1 + OptimizerSlots(index)
                                                           : 1;
    bytes += copies * state.elements() * static_cast<int64_t>(c10::elementSize(state.dtype));
  }
  return bytes;
}

absl::StatusOr<std::string> TokeniseText(const v1::JobSpec& spec, bool is_validation,
                                         const Inputs& inputs, const Path& output) {
  ASSIGN_OR_RETURN(const Model model, LoadModel(spec, inputs, FloatsOf(spec)));
  const std::string field = is_validation ? "validation.data.text" : "data.text";
  TextSource source =
      SourceFor(is_validation ? spec.validation().data() : spec.data(), spec, model);
  ASSIGN_OR_RETURN(source.ids, Within(field, AcceptedTokens(model.graph.inputs)));
  return Within(field, StoreTokens(source, inputs, output));
}

absl::StatusOr<Task> PrepareTask(const v1::JobSpec& spec, const Inputs& inputs,
                                 const TextWork& work) {
  Task task;
  task.spec = spec;
  task.deal = DealOf(spec);
  task.memory_options = MemoryOptionsOf(spec);
  if (spec.precision() == v1::JobSpec::BF16) task.autocast = at::kBFloat16;
  if (spec.precision() == v1::JobSpec::FP16) task.autocast = at::kHalf;
  ASSIGN_OR_RETURN(task.model, LoadModel(spec, inputs, FloatsOf(spec)));

  Errors errors;
  errors.Check(UseInitialWeights(spec.model(), inputs, task.model));
  auto rules =
      ApplyGroups(spec.optimizer(), task.model.graph.state, HiddenMatrices(task.model.graph));
  if (errors.Check(rules.status())) task.rules = *std::move(rules);
  errors.Check(CheckGatherGroups(task.model.graph, task.memory_options.gather_groups));
  errors.Check(OpenTrainingData(task, inputs, work));
  if (spec.has_validation()) errors.Check(OpenValidationData(task, inputs, work));
  RETURN_IF_ERROR(errors.status(kMaxRefusalBytes));

  if (spec.has_epochs()) {
    const double exact = (spec.epochs() * static_cast<double>(task.samples.size()) -
                          static_cast<double>(spec.data().offset())) /
                         spec.batch_size();
    if (exact > kMaxSteps) return BadInput("epochs gives more than ", kMaxSteps, " steps");
    // The margin keeps the rounding of a number such as 1.1 from adding a step.
    task.spec.set_steps(std::max(1, static_cast<int>(std::ceil(exact - 1e-6))));
  }
  const bool knows_steps =
      spec.has_steps() || !spec.data().has_text() || work.kind != TextWork::kCheck;
  if (knows_steps && spec.optimizer().schedule().has_decay_steps())
    RETURN_IF_ERROR(CheckSchedule(spec.optimizer().schedule(), task.spec.steps()));
  RETURN_IF_ERROR(FinishModel(task));
  RETURN_IF_ERROR(ChooseArithmetic(task));
  RETURN_IF_ERROR(LayOut(task));
  RETURN_IF_ERROR(AllErrors({CheckBatchNorms(task), CheckGpuLimits(task)}));
  AddWarnings(task, knows_steps);
  return task;
}

}  // namespace lockstep
