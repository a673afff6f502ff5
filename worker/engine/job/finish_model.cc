#include "worker/engine/job/finish_model.h"

#include "common/status.h"
#include "worker/engine/passes/class_loss.h"
#include "worker/engine/passes/experts.h"
#include "worker/engine/tuning/frozen.h"
#include "worker/engine/tuning/preference.h"

namespace lockstep {
namespace {

// The fewest classes for which the head runs in blocks. That pays if it can skip tokens with no
// target, or if a batch has many logits. Otherwise one product for all of them is faster.
int64_t LeastClassesForBlocks(const Task& task) {
  constexpr int64_t kMostLogits = int64_t{1} << 26;
  if (task.samples.has_gaps()) return 0;
  const Batch shapes = task.samples.Shapes(1);
  const std::vector<Input>& inputs = task.model.graph.inputs;
  const size_t ids = std::ranges::find(inputs, "input_ids", &Input::name) - inputs.begin();
  if (ids == inputs.size()) return INT64_MAX;
  return kMostLogits / shapes[ids].numel() / task.spec.batch_size() + 1;
}

}  // namespace

absl::Status FinishModel(Task& task) {
  Model& model = task.model;
  JoinHeadAndLoss(model, LeastClassesForBlocks(task));
  if (task.spec.loss().has_dpo()) {
    RETURN_IF_ERROR(Within("loss.dpo", UsePreferenceLoss(task.spec.loss().dpo().beta(),
                                                         task.validation.has_value(), model)));
    task.rules.resize(model.graph.state.size());
  } else if (task.validation) {
    AddClassTally(model);
  }
  NoteRoutings(model.graph);
  return model.adapter ? LeaveFrozenWeightsInInputs(task.autocast, model) : absl::OkStatus();
}

}  // namespace lockstep
