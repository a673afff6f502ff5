#include "worker/engine/job/trial.h"

#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <torch/csrc/autograd/autograd.h>

#include "absl/cleanup/cleanup.h"
#include "common/spec/arithmetic.h"
#include "common/status.h"
#include "worker/engine/partition/stages.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

constexpr double kMostTriedMultiplyAdds = 2e9;
constexpr double kMostTriedBytes = 256 << 20;

bool IsSmallEnoughToTry(const Model& model, const Batch& shapes) {
  const Values values = model.ShapesFor(shapes);
  double bytes = 0;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) bytes += static_cast<double>(value.toTensor().nbytes());
  }
  double cost = 0;
  for (const double of_unit : UnitCosts(model.graph, values)) cost += of_unit;
  return bytes <= kMostTriedBytes && cost <= kMostTriedMultiplyAdds;
}

absl::StatusOr<Values> FirstValues(const Task& task, int64_t first, int64_t rows) {
  const Graph& graph = task.model.graph;
  const uint64_t seed = task.spec.seed();
  const std::vector<int64_t> picks = task.samples.Pick(
      first, rows, task.spec.data().shuffle() ? std::optional(seed) : std::nullopt);
  ASSIGN_OR_RETURN(const Batch batch, task.samples.Read(picks, seed, first));
  Values values(graph.values);
  for (size_t i = 0; i < batch.size(); ++i) values[graph.inputs[i].value] = batch[i];
  for (size_t i = 0; i < graph.state.size(); ++i) {
    const State& state = graph.state[i];
    // The trial has no autocast, on which a frozen weight that stays in 16 bits may rely.
    const bool is_narrow =
        task.model.adapter && !state.is_checkpointed && c10::isReducedFloatingType(state.dtype);
    const at::Tensor tensor =
        at::empty(state.shape, is_narrow ? task.model.adapter->dtype : state.dtype);
    RETURN_IF_ERROR(Initialise(task.model.initial[i], RandomStream(seed), {{0, tensor.view(-1)}}));
    values[state.value] =
        tensor.requires_grad_(state.role == State::kParameter && state.requires_grad);
  }
  return values;
}

// Runs forward and backward on the `rows` samples of step 1 that begin at its row `first`.
absl::Status TryRows(const Task& task, int64_t first, int64_t rows) {
  const Graph& graph = task.model.graph;
  // Text has not been tokenised at this point. Synchronised batch norm needs the other tiles' rows.
  if (!task.model.is_imported() || task.spec.data().has_text() ||
      (task.cut.sync_group && rows == 1) ||
      !IsSmallEnoughToTry(task.model, task.samples.Shapes(rows)))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(Values values, FirstValues(task, first, rows));
  const absl::Cleanup restore = [usual = c10::get_default_dtype()] {
    c10::set_default_dtype(usual);
  };
  if (task.spec.precision() == v1::JobSpec::FP64)
    c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
  const auto refusal = [&](std::string_view cause) {
    return BadInput(task.model.field(), ": step 1 would fail: ", cause.substr(0, cause.find('\n')));
  };
  try {
    const PortableScope arithmetic(IsPortable(task.spec));
    RunWholeBatch(graph, {.seed = task.spec.seed(), .step = 1, .rows = rows}, values);
    const at::Tensor loss = values[graph.loss].toTensor();
    if (loss.requires_grad()) torch::autograd::backward({loss});
  } catch (const c10::Error& error) {
    return refusal(absl::StrCat("in the backward pass, ", error.what_without_backtrace()));
  } catch (const std::exception& error) {
    return refusal(error.what());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status TryFirstStep(const Task& task) {
  const int64_t batch = task.spec.batch_size();
  if (GathersRows(task.model.graph)) return TryRows(task, 0, batch);
  const int64_t most = task.RowsOf(0, batch);
  const int64_t fewest = task.RowsOf(task.deal.tiles - 1, batch);
  RETURN_IF_ERROR(TryRows(task, 0, most));
  return fewest == most || fewest == 0 ? absl::OkStatus() : TryRows(task, batch - fewest, fewest);
}

}  // namespace lockstep
