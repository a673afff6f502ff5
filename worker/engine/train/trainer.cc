#include "worker/engine/train/trainer.h"

#include <chrono>
#include <cmath>
#include <iostream>
#include <ranges>

#include "common/status.h"
#include "worker/engine/device/device.h"
#include "worker/engine/train/axes.h"
#include "worker/engine/train/checkpoint.h"
#include "worker/engine/train/feeder.h"
#include "worker/engine/train/inventory.h"
#include "worker/engine/train/layer_tracker.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

class Trainer {
 public:
  Trainer(const Task& task, const Mesh& mesh, Part part, const TrainerSetting& setting)
      : task_(task),
        spec_(task.spec),
        mesh_(mesh),
        setting_(setting),
        session_(mesh, task.model, std::move(part),
                 {task.deal, task.cut.slices, task.stages, spec_.reduction() != v1::JobSpec::NATIVE,
                  spec_.seed(), spec_.optimizer(), task.rules, task.autocast,
                  spec_.broadcast_buffers(), task.savers}),
        feeder_(task, session_.own_tiles(), mesh.device()),
        observer_(mesh) {}

  absl::Status Run() {
    RETURN_IF_ERROR(session_.Initialise());
    v1::Report start;
    start.set_steps(spec_.steps());
    if (setting_.observes) {
      observer_.Add(v1::INITIAL_STATE,
                    SubjectsOf(InventoryOf(session_),
                               {Item::kParameter, Item::kConstant, Item::kWrittenBuffer}));
      *start.add_observations() = observer_.EndStep(0);
    }
    RETURN_IF_ERROR(ReportFromFirstRank(start));

    Clock::time_point last_end = Clock::now();
    for (int step = 1; step <= spec_.steps(); ++step) {
      v1::Report report;
      ASSIGN_OR_RETURN(v1::StepMetrics metrics, Within(absl::StrCat("step ", step), Step(step)));
      if (setting_.observes) *report.add_observations() = observer_.EndStep(step);
      const Clock::time_point end = Clock::now();
      metrics.set_step_seconds(
          std::chrono::duration<double>(end - std::exchange(last_end, end)).count());
      *report.add_metrics() = std::move(metrics);
      RETURN_IF_ERROR(ReportFromFirstRank(report));
    }
    return Finish();
  }

 private:
  absl::Status ReportFromFirstRank(const v1::Report& report) const {
    return mesh_.rank() == 0 ? setting_.report(report) : absl::OkStatus();
  }

  // Whether it is the first of its pipeline stage.
  bool LeadsStage() const {
    return mesh_.rank() % (mesh_.world().size() / spec_.mesh().pipeline()) == 0;
  }

  // A step that the scaler skips is no failure, as long as a lower scale may still help. No scale
  // repairs a loss, though the next batch may.
  absl::Status CheckFinite(v1::StepMetrics& metrics) {
    constexpr double kLeastScale = 0x1p-14;
    constexpr int kMostBadLosses = 3;
    bad_losses_ = std::isfinite(metrics.loss()) ? 0 : bad_losses_ + 1;
    metrics.set_skipped(!std::isfinite(metrics.grad_norm()) && metrics.loss_scale() > kLeastScale &&
                        bad_losses_ < kMostBadLosses);
    if (metrics.skipped() && mesh_.rank() == 0) {
      std::cerr << absl::StrCat(
          "step ", metrics.step(),
          " is skipped, as a gradient is not finite; the loss scale falls to ",
          metrics.loss_scale() / 2, "\n");
    }
    if (metrics.skipped() || (std::isfinite(metrics.loss()) && std::isfinite(metrics.grad_norm())))
      return absl::OkStatus();
    return absl::OutOfRangeError(
        absl::StrCat("the ", std::isfinite(metrics.loss()) ? "gradient" : "loss",
                     " is not finite; lower the learning rate, or check the data and the weights"));
  }

  absl::StatusOr<v1::StepMetrics> Step(int step) {
    const int64_t rows = spec_.batch_size();
    ASSIGN_OR_RETURN(std::vector<Tile> tiles, feeder_.NextStep());
    if (setting_.observes) ObserveBatch(tiles);
    v1::StepMetrics metrics;
    metrics.set_step(step);
    metrics.set_samples(spec_.batch_size());
    metrics.set_tokens(rows * TokensPerSample(tiles[0]));
    metrics.set_lr(LearningRate(spec_.optimizer(), step, spec_.steps()));
    if (session_.scaler()) metrics.set_loss_scale(session_.scaler()->scale());
    if (step == spec_.steps() && LeadsStage())
      tracker_.emplace(session_.own_graph(), mesh_.device());
    session_.Forward(step, std::move(tiles), tracker_ ? &*tracker_ : nullptr);
    session_.Backward();
    metrics.set_loss(session_.loss().mean());
    metrics.set_grad_norm(session_.GradientNorm());
    RETURN_IF_ERROR(CheckFinite(metrics));
    // The bits of a NaN depend on the order of a kernel's operands, and mean nothing.
    if (setting_.observes && std::isfinite(metrics.loss()))
      observer_.Add(v1::LOSS, "loss", metrics.loss());
    if (setting_.observes && !metrics.skipped()) ObserveGradients(metrics);
    session_.Step(metrics.grad_norm(), metrics.lr());
    if (setting_.observes) ObserveState();

    const int every = spec_.validation().has_every() ? spec_.validation().every() : spec_.steps();
    if (task_.validation && step % every == 0) {
      ASSIGN_OR_RETURN(const double loss, Validate(*task_.validation, step));
      metrics.set_val_loss(loss);
    }
    return metrics;
  }

  absl::StatusOr<double> Validate(const Samples& samples, int step) {
    Loss total;
    session_.Eval();
    for (int64_t first = 0; first < samples.size(); first += spec_.batch_size()) {
      const int64_t rows = std::min<int64_t>(spec_.batch_size(), samples.size() - first);
      ASSIGN_OR_RETURN(std::vector<Tile> tiles, feeder_.HeldOut(first, rows));
      session_.Forward(step, std::move(tiles));
      const Loss loss = session_.loss();
      total = {total.sum + loss.sum, total.count + loss.count};
    }
    session_.Train();
    return total.mean();
  }

  int64_t TokensPerSample(const Tile& tile) const {
    const std::vector<Input>& inputs = session_.graph().inputs;
    const auto ids = std::ranges::find(inputs, "input_ids", &Input::name);
    return ids == inputs.end() ? 0 : tile.inputs[ids - inputs.begin()].numel() / tile.rows;
  }

  void ObserveBatch(const std::vector<Tile>& tiles) {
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
    observer_.Add(v1::BATCH, subjects);
  }

  void ObserveGradients(const v1::StepMetrics& metrics) {
    // A fault spreads backwards, so the last tensor that differs is the nearest to it.
    std::vector<Subject> subjects;
    const std::map<int, Share> gradients = session_.SharesOfGradients();
    for (const auto& [index, share] : gradients | std::views::reverse) {
      subjects.push_back({session_.graph().state[index].name, share});
    }
    observer_.Add(v1::GRADIENT, subjects);
    observer_.Add(v1::NORM, "grad_norm", metrics.grad_norm());
  }

  void ObserveState() {
    const std::vector<Item> items = InventoryOf(session_);
    observer_.Add(v1::PARAMETER, SubjectsOf(items, {Item::kParameter}));
    observer_.Add(v1::OPTIMIZER_STATE, SubjectsOf(items, {Item::kOptimizerState}));
    observer_.Add(v1::BUFFER, SubjectsOf(items, {Item::kWrittenBuffer}));
  }

  absl::Status Finish() {
    const std::vector<Item> items = InventoryOf(session_);
    v1::Report report;
    v1::Checkpoint& manifest = *report.mutable_checkpoint();
    ASSIGN_OR_RETURN(manifest, Within("the last checkpoint", WriteShards(items, setting_.folder)));
    const uint64_t fingerprint =
        JointFingerprint(mesh_, SubjectsOf(items, {Item::kParameter, Item::kConstant,
                                                   Item::kWrittenBuffer, Item::kOptimizerState}));
    if (mesh_.rank() == 0) {
      report.set_fingerprint(fingerprint);
      manifest.set_step(spec_.steps());
      *manifest.mutable_cut() = spec_.cut();
      RETURN_IF_ERROR(DescribeTensors(items, task_.model, manifest));
    }
    if (tracker_)
      (*report.add_memory() = tracker_->Summarised()).set_stage(mesh_.coordinate(kPipelineAxis));
    const MemoryUse peaks = PeakMemory(mesh_.device());
    report.add_peak_memory_bytes(peaks.total_bytes);
    report.add_peak_tensor_bytes(peaks.tensor_bytes);
    return setting_.report(report);
  }

  const Task& task_;
  const v1::JobSpec& spec_;
  const Mesh& mesh_;
  const TrainerSetting& setting_;
  Session session_;
  Feeder feeder_;
  Observer observer_;
  std::optional<LayerTracker> tracker_;
  int bad_losses_ = 0;  // In a row.
};

}  // namespace

absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting) {
  ASSIGN_OR_RETURN(
      Part part,
      task.PartAt({mesh.coordinate(kTensorAxis), mesh.coordinate(kSpatialAxis)}, task.shapes));
  return Trainer(task, mesh, std::move(part), setting).Run();
}

}  // namespace lockstep
