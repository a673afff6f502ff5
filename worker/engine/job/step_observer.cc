#include "worker/engine/job/step_observer.h"

#include <cmath>
#include <ranges>

#include "common/spec/sketched_steps.h"

namespace lockstep {

v1::Observation StepObserver::OfInitialState() {
  Add(v1::INITIAL_STATE,
      SubjectsOf(InventoryOf(session_), {Item::kParameter, Item::kConstant, Item::kWrittenBuffer}));
  return observer_.EndStep(0);
}

Tracer* StepObserver::BeginStep(int step, const std::vector<Tile>& tiles) {
  step_ = step;
  std::vector<Subject> subjects;
  for (size_t i = 0; i < tiles[0].inputs.size(); ++i) {
    if (!tiles[0].inputs[i].defined()) continue;
    Subject& subject = subjects.emplace_back(Subject{session_.graph().inputs[i].name, {}});
    for (const Tile& tile : tiles) {
      if (!session_.answers_for_tiles()) break;
      const at::Tensor flat = tile.inputs[i].view(-1);
      subject.share.push_back({flat.numel() / tile.rows * tile.first_row, flat});
    }
  }
  Add(v1::BATCH, subjects);
  return IsTraced() ? &tracer_.emplace(session_.part(), /*takes_sums=*/true) : nullptr;
}

void StepObserver::AddRouting(const RoutingLog& log) {
  for (size_t i = 0; i < log.layers.size(); ++i)
    observer_.AddRouting(session_.graph().expert_layers[i].module, log.layers[i].fingerprint);
}

void StepObserver::AfterBackward(const v1::StepMetrics& metrics) {
  // The bits of a NaN depend on the order of a kernel's operands, and mean nothing.
  if (std::isfinite(metrics.loss())) observer_.Add(v1::LOSS, "loss", metrics.loss());
  if (metrics.skipped()) return;
  // A fault spreads backwards, so the last tensor that differs is the nearest to it.
  std::vector<Subject> subjects;
  const std::map<int, Share> gradients = session_.SharesOfGradients();
  for (const auto& [index, share] : gradients | std::views::reverse) {
    subjects.push_back({session_.graph().state[index].name, share});
  }
  Add(v1::GRADIENT, subjects);
  observer_.Add(v1::NORM, "grad_norm", metrics.grad_norm());
}

v1::Observation StepObserver::EndStep() {
  const std::vector<Item> items = InventoryOf(session_);
  Add(v1::PARAMETER, SubjectsOf(items, {Item::kParameter}));
  Add(v1::OPTIMIZER_STATE, SubjectsOf(items, {Item::kOptimizerState}));
  Add(v1::BUFFER, SubjectsOf(items, {Item::kWrittenBuffer}));
  return observer_.EndStep(step_);
}

void StepObserver::AddTrace(v1::Report& report) {
  if (!tracer_) return;
  trace_.set_rank(mesh_.rank());
  tracer_->Describe(trace_, /*with_stages=*/mesh_.rank() == 0);
  *report.add_traces() = std::move(trace_);
}

bool StepObserver::IsTraced() const {
  return options_.probe != nullptr && options_.probe->kind() == v1::Probe::REPLAY &&
         step_ == options_.steps;
}

bool StepObserver::Sketches(v1::Phase phase) const {
  if (options_.probe != nullptr) return options_.probe->kind() != v1::Probe::REPLAY || IsTraced();
  return options_.sketches && (phase == v1::GRADIENT || phase == v1::PARAMETER) &&
         IsSketched(step_, options_.steps);
}

void StepObserver::Add(v1::Phase phase, const std::vector<Subject>& subjects) {
  observer_.Add(phase, subjects, Sketches(phase));
  if (!IsTraced() || phase != options_.probe->phase()) return;
  const auto found = std::ranges::find(subjects, options_.probe->tensor(), &Subject::name);
  const auto& pieces = options_.probe->pieces();
  if (found != subjects.end()) MeasurePieces(found->share, {pieces.begin(), pieces.end()}, trace_);
}

}  // namespace lockstep
