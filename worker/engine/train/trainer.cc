#include "worker/engine/train/trainer.h"

#include <chrono>
#include <cmath>
#include <ranges>

#include "common/status.h"
#include "worker/engine/data/order.h"
#include "worker/engine/device/device.h"
#include "worker/engine/train/axes.h"
#include "worker/engine/train/checkpoint.h"
#include "worker/engine/train/inventory.h"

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
                  spec_.seed(), spec_.optimizer(), task.rules}),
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

  // This rank's tiles of the `rows` samples that follow position `first`.
  absl::StatusOr<std::vector<Tile>> ReadTiles(const Samples& samples, int64_t first, int64_t rows,
                                              std::optional<uint64_t> shuffle) const {
    std::vector<Tile> tiles;
    for (const int index : session_.own_tiles()) {
      Tile& tile = tiles.emplace_back(Tile{task_.FirstRow(index), task_.RowsOf(index, rows), {}});
      if (tile.rows == 0) continue;
      std::vector<int64_t> picks(tile.rows);
      for (int64_t i = 0; i < tile.rows; ++i) {
        picks[i] = SampleAt(first + tile.first_row + i, samples.size(), shuffle);
      }
      ASSIGN_OR_RETURN(tile.inputs, samples.Read(picks));
      for (at::Tensor& input : tile.inputs) {
        if (input.defined()) input = input.to(mesh_.device());
      }
    }
    return tiles;
  }

  absl::StatusOr<v1::StepMetrics> Step(int step) {
    const int64_t rows = spec_.batch_size();
    ASSIGN_OR_RETURN(
        const std::vector<Tile> tiles,
        ReadTiles(task_.samples, (step - 1) * rows, rows,
                  spec_.data().shuffle() ? std::optional(spec_.seed()) : std::nullopt));
    if (setting_.observes) ObserveBatch(tiles);
    v1::StepMetrics metrics;
    metrics.set_step(step);
    metrics.set_samples(spec_.batch_size());
    metrics.set_tokens(rows * TokensPerSample(tiles[0]));
    metrics.set_lr(LearningRate(spec_.optimizer(), step, spec_.steps()));
    metrics.set_loss(session_.ComputeGradients(step, tiles).mean());
    metrics.set_grad_norm(session_.GradientNorm());
    if (!std::isfinite(metrics.loss()) || !std::isfinite(metrics.grad_norm())) {
      return absl::OutOfRangeError(absl::StrCat(
          "the ", std::isfinite(metrics.loss()) ? "gradient" : "loss",
          " is not finite; lower the learning rate, or check the data and the weights"));
    }
    if (setting_.observes) ObserveGradients(metrics);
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
    for (int64_t first = 0; first < samples.size(); first += spec_.batch_size()) {
      const int64_t rows = std::min<int64_t>(spec_.batch_size(), samples.size() - first);
      ASSIGN_OR_RETURN(const std::vector<Tile> tiles,
                       ReadTiles(samples, first, rows, std::nullopt));
      const Loss loss = session_.Evaluate(step, tiles);
      total = {total.sum + loss.sum, total.count + loss.count};
    }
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
    observer_.Add(v1::LOSS, "loss", metrics.loss());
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
    const MemoryPeaks peaks = PeakMemory(mesh_.device());
    report.add_peak_memory_bytes(peaks.total_bytes);
    report.add_peak_tensor_bytes(peaks.tensor_bytes);
    return setting_.report(report);
  }

  const Task& task_;
  const v1::JobSpec& spec_;
  const Mesh& mesh_;
  const TrainerSetting& setting_;
  Session session_;
  Observer observer_;
};

}  // namespace

absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting) {
  ASSIGN_OR_RETURN(
      Part part,
      task.PartAt({mesh.coordinate(kTensorAxis), mesh.coordinate(kSpatialAxis)}, task.shapes));
  return Trainer(task, mesh, std::move(part), setting).Run();
}

}  // namespace lockstep
