#include "worker/engine/train/task.h"

#include <cmath>

#include "common/run_spec.h"
#include "common/status.h"
#include "worker/engine/models/load.h"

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

absl::StatusOr<Task> PrepareTask(const v1::JobSpec& spec, const Inputs& inputs,
                                 const TextWork& work) {
  Task task;
  task.spec = spec;
  task.deal = DealOf(spec);
  const at::ScalarType dtype = spec.precision() == v1::JobSpec::FP64 ? at::kDouble : at::kFloat;
  ASSIGN_OR_RETURN(task.model, LoadModel(spec.model(), inputs, dtype));
  ASSIGN_OR_RETURN(task.rules, ApplyGroups(spec.optimizer(), task.model.graph.state));

  const auto open = [&](const char* field, const v1::Data& data) {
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
  AddWarnings(task);
  return task;
}

}  // namespace lockstep
