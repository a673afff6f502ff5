#include "worker/engine/train/task.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "common/run_spec.h"
#include "common/status.h"
#include "worker/engine/models/load.h"
#include "worker/engine/partition/stages.h"

namespace lockstep {
namespace {

Deal DealOf(const v1::JobSpec& spec) {
  const Sharding sharding = spec.sharding() == v1::JobSpec::OPTIMIZER   ? Sharding::kOptimizer
                            : spec.sharding() == v1::JobSpec::GRADIENTS ? Sharding::kGradients
                                                                        : Sharding::kParameters;
  return {spec.cut().data(), spec.mesh().replicate(), spec.mesh().shard(), sharding};
}

// An archive may take only some numbers of rows.
absl::Status CheckTiles(const Task& task, int64_t batch, std::string_view cause) {
  const Bounds allowed = task.model.graph.inputs[0].shape[0];
  for (int tile = 0; tile < task.deal.tiles; ++tile) {
    const int64_t rows = task.RowsOf(tile, batch);
    if (rows == 0 || allowed.Contains(rows)) continue;
    const int64_t nearest = std::clamp(rows, allowed.least, allowed.most);
    return BadInput(cause, " a tile of ", rows, " samples, but model.exported takes ",
                    allowed.least == allowed.most ? "exactly "
                    : rows < nearest              ? "at least "
                                                  : "at most ",
                    nearest, "; export it with a dynamic batch, or make every tile that size");
  }
  return absl::OkStatus();
}

absl::StatusOr<Samples> DrawSamples(const std::string& field, const v1::Data::Synthetic& spec,
                                    const Model& model) {
  const std::vector<Input>& inputs = model.graph.inputs;
  std::vector<int64_t> shape(spec.shape().begin(), spec.shape().end());
  if (shape.size() + 1 != inputs[0].shape.size()) {
    return BadInput(field, ".synthetic.shape has ", shape.size(),
                    " sizes, but the model takes the channels and ", inputs[0].shape.size() - 2,
                    " spatial sizes");
  }
  const Samples alone = Samples::Synthetic(1, 0, {inputs[0]}, {shape});
  const at::Tensor output = model.ShapesFor(alone.Shapes(1))[model.prediction].toTensor();
  return Samples::Synthetic(spec.samples(), spec.seed(), inputs,
                            {shape, output.sizes().slice(inputs[1].is_label ? 2 : 1).vec()});
}

// Names the axis whose cut cannot work, and the sizes that can.
absl::Status CheckCut(const Task& task) {
  constexpr int kMostTried = 64;
  const auto attempt = [&](PerAxis<int> slices) {
    return Partition(task.model, task.shapes, {slices, task.cut.spatial_dim},
                     {TileRange{0, 1}, TileRange{0, 1}})
        .status();
  };
  PerAxis<int> slices = {1, 1};
  for (const auto& [axis, name] : {std::pair{kTensorCut, "tensor"}, {kSpatialCut, "spatial"}}) {
    const int wanted = slices[axis] = task.cut.slices[axis];
    const absl::Status status = wanted > 1 ? attempt(slices) : absl::OkStatus();
    if (status.ok()) continue;
    std::vector<int> working = {1};
    for (slices[axis] = 2; slices[axis] <= kMostTried; ++slices[axis]) {
      if (attempt(slices).ok()) working.push_back(slices[axis]);
    }
    return BadInput("cut.", name, " ", wanted, " ", status.message(), "; for cut.", name,
                    " and mesh.", name, ", these sizes work: ", absl::StrJoin(working, ", "));
  }
  return absl::OkStatus();
}

absl::Status LayOut(Task& task) {
  const v1::JobSpec& spec = task.spec;
  const Graph& graph = task.model.graph;
  task.cut = {{spec.cut().tensor(), spec.cut().spatial()}, spec.cut().spatial_dim()};
  task.stages = {0, static_cast<int>(graph.units.size())};
  if (task.cut.slices == PerAxis<int>{1, 1} && spec.mesh().pipeline() == 1 &&
      spec.model().layers().empty())
    return absl::OkStatus();
  // With one row, a dim that holds the batch could not be told from one that does not.
  const Bounds rows = graph.inputs[0].shape[0];
  const Batch batch = task.samples.Shapes(
      std::clamp<int64_t>(task.FirstRow(1), std::min<int64_t>(2, rows.most), rows.most));
  task.shapes = task.model.ShapesFor(batch);
  if (task.validation) {
    const Batch held_out = task.validation->Shapes(batch[0].size(0));
    task.model.ShapesFor(held_out);
    if (spec.cut().spatial() > 1 && held_out[0].sizes() != batch[0].sizes()) {
      return BadInput(
          "validation.data: with cut.spatial, its samples must have the shape of the training "
          "data's");
    }
  }
  RETURN_IF_ERROR(CheckCut(task));
  ASSIGN_OR_RETURN(task.stages, CutIntoStages(graph, task.shapes, spec.mesh().pipeline()));
  return absl::OkStatus();
}

void AddWarnings(Task& task) {
  Model& model = task.model;
  if (model.loss_depends_on_cut && task.deal.tiles > 1) {
    model.warnings.emplace_back(
        "the loss is no plain mean that Lockstep knows, so a step's loss is the mean of its tiles' "
        "losses, weighted by their rows, and may depend on cut.data");
  }
  for (const Node& node : model.graph.nodes) {
    if (!task.validation || node.op.schema().name() != "lockstep::fill_random_") continue;
    model.warnings.push_back(
        absl::StrCat("validation: eval mode turns off dropout, but not ", Describe(node)));
    break;
  }
}

}  // namespace

absl::StatusOr<Part> Task::PartAt(PerAxis<int> coordinates, const Values& tile_shapes) const {
  return Partition(
      model, tile_shapes, cut,
      {PartOf(cut.slices[kTensorCut], spec.mesh().tensor(), coordinates[kTensorCut]),
       PartOf(cut.slices[kSpatialCut], spec.mesh().spatial(), coordinates[kSpatialCut])});
}

absl::StatusOr<Task> PrepareTask(const v1::JobSpec& spec, const Inputs& inputs,
                                 const TextWork& work) {
  Task task;
  task.spec = spec;
  task.deal = DealOf(spec);
  const at::ScalarType dtype = spec.precision() == v1::JobSpec::FP64 ? at::kDouble : at::kFloat;
  ASSIGN_OR_RETURN(task.model, LoadModel(spec, inputs, dtype));
  ASSIGN_OR_RETURN(task.rules, ApplyGroups(spec.optimizer(), task.model.graph.state));

  const auto open = [&](const char* field, const v1::Data& data) {
    if (data.has_synthetic()) return DrawSamples(field, data.synthetic(), task.model);
    return Samples::Open(field, {data, spec.model().hugging_face(), Bounds(), task.model.end_token},
                         task.model.graph.inputs, inputs, work);
  };
  ASSIGN_OR_RETURN(task.samples, open("data", spec.data()));
  RETURN_IF_ERROR(CheckTiles(
      task, spec.batch_size(),
      absl::StrCat("batch_size ", spec.batch_size(), " and cut.data ", task.deal.tiles, " give")));
  if (spec.has_validation()) {
    ASSIGN_OR_RETURN(Samples validation, open("validation.data", spec.validation().data()));
    if (!spec.validation().data().has_text() || work.kind != TextWork::kCheck) {
      RETURN_IF_ERROR(CheckTiles(
          task, validation.size() % spec.batch_size(),
          absl::StrCat("validation.data has ", validation.size(), " samples, which leaves")));
    }
    task.validation = std::move(validation);
  }
  if (spec.has_epochs()) {
    const double exact =
        spec.epochs() * static_cast<double>(task.samples.size()) / spec.batch_size();
    if (exact > kMaxSteps) return BadInput("epochs gives more than ", kMaxSteps, " steps");
    // The margin keeps the rounding of a number such as 1.1 from adding a step.
    task.spec.set_steps(std::max(1, static_cast<int>(std::ceil(exact - 1e-6))));
  }
  RETURN_IF_ERROR(LayOut(task));
  AddWarnings(task);
  return task;
}

}  // namespace lockstep
