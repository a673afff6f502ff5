#include "worker/engine/job/trainer.h"

#include <array>
#include <chrono>
#include <cmath>
#include <iostream>

#include "common/net/lease.h"
#include "common/status.h"
#include "worker/engine/checkpoint/checkpoint.h"
#include "worker/engine/comm/timed_scope.h"
#include "worker/engine/device/device.h"
#include "worker/engine/job/auditor.h"
#include "worker/engine/job/expert_metrics.h"
#include "worker/engine/job/feeder.h"
#include "worker/engine/job/step_observer.h"
#include "worker/engine/job/task_session.h"
#include "worker/engine/job/warnings.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/observe/layer_tracker.h"
#include "worker/engine/observe/profiler.h"
#include "worker/engine/partition/stages.h"
#include "worker/engine/train/inventory.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kDefaultSavePeriod = std::chrono::minutes(10);

// Perturbs a twin's start by changing the last three bits of each nonzero fp64 weight. The change
// is a function of the highest bits of the fraction, which even bf16 has, so equal weights stay
// equal. With a `fraction`, the change has that relative size instead.
void Nudge(const Session& session, double fraction) {
  for (const at::Tensor& shard : session.LocalParameters()) {
    if (shard.scalar_type() != at::kDouble) continue;
    const at::Tensor bits = shard.view(at::kLong);
    const at::Tensor high = bits.bitwise_right_shift(45);
    if (fraction == 0) {
      bits.bitwise_xor_(high.bitwise_and(6).bitwise_or(1).mul(shard.ne(0)));
    } else {
      shard.add_(shard.mul(high.bitwise_and(2).sub(1)).mul(fraction));
    }
  }
}

v1::StepSplit TakeSplit() {
  const TimeBreakdown seconds = TakeTimeBreakdown();
  v1::StepSplit split;
  split.set_compute(seconds[kCompute]);
  split.set_communication(seconds[kCommunication]);
  split.set_data(seconds[kData]);
  split.set_waiting(seconds[kWaiting]);
  return split;
}

// Writes a rank's shards, and sends them with `report`.
absl::Status Save(const TrainerSetting& setting, int rank, v1::Checkpoint manifest,
                  v1::Report report, const std::vector<Item>& items) {
  const std::string step = absl::StrCat(manifest.step());
  absl::Status status = WriteShards(items, setting.folder / step, setting.writes_durably, manifest);
  v1::CheckpointPart& part = *report.add_parts();
  part.set_rank(rank);
  *part.mutable_checkpoint() = std::move(manifest);
  if (status.ok()) status = setting.report(report).status();
  return Within("cannot save the checkpoint of step " + step, status);
}

class Trainer {
 public:
  Trainer(const Task& task, const Mesh& mesh, Session& session, const TrainerSetting& setting)
      : task_(task),
        spec_(task.spec),
        mesh_(mesh),
        setting_(setting),
        session_(session),
        done_(setting.restore == nullptr || TakesSingleSteps() ? 0 : setting.restore->step()) {}

  absl::Status Run() {
    RETURN_IF_ERROR(Start());
    Clock::time_point last_end = last_save_ = Clock::now();
    const int first_step = done_ + 1;
    while (done_ < spec_.steps()) {
      if (TakesSingleSteps() && done_ >= first_step) RETURN_IF_ERROR(Load());
      const int step = done_ + 1;
      setting_.activity.Advance(step);
      const auto& profiled = spec_.profile().steps();
      if (!profiler_ && !profiled.empty() && step >= profiled[0] && step <= profiled[1])
        profiler_.emplace(mesh_.rank());
      v1::Report report;
      ASSIGN_OR_RETURN(v1::StepMetrics metrics, Within(absl::StrCat("step ", step), Step(step)));
      if (observer_) *report.add_observations() = observer_->EndStep();
      const Clock::time_point end = Clock::now();
      metrics.set_step_seconds(
          std::chrono::duration<double>(end - std::exchange(last_end, end)).count());
      *report.add_metrics() = std::move(metrics);
      done_ = step;
      const v1::StepSplit split = TakeSplit();
      if (step > first_step) *report.add_splits() = split;
      if (profiler_ && step == profiled[1]) RETURN_IF_ERROR(EndProfile());
      ASSIGN_OR_RETURN(const bool pauses, ReportFromFirstRank(report));
      if (done_ == spec_.steps()) break;
      ASSIGN_OR_RETURN(const bool ends, BetweenSteps(pauses));
      if (ends) break;
    }
    if (profiler_) RETURN_IF_ERROR(EndProfile());
    return Finish();
  }

 private:
  bool IsProbe(v1::Probe::Kind kind) const {
    return setting_.probe != nullptr && setting_.probe->kind() == kind;
  }

  bool TakesSingleSteps() const {
    return setting_.probe != nullptr && !setting_.probe->single_steps().empty();
  }

  // Gives the session the state from which the next step starts. A probe of single steps calls this
  // before each, and it then skips the steps in between.
  absl::Status Load() {
    if (TakesSingleSteps())
      done_ = *std::ranges::upper_bound(setting_.probe->single_steps(), done_) - 1;
    feeder_.emplace(task_, session_.own_tiles(), mesh_.device(), done_);
    // A new observer names its tensors again, as it must after a gap in the steps.
    if (setting_.observes)
      observer_.emplace(mesh_, session_,
                        StepObserver::Options{spec_.steps(), setting_.sketches, setting_.probe});
    if (setting_.restore != nullptr) {
      const auto restore = TakesSingleSteps() ? RestoreAcrossCuts : Restore;
      RETURN_IF_ERROR(
          Within(absl::StrCat("the checkpoint of step ", setting_.restore->step()),
                 restore(*setting_.restore, setting_.open_shard, task_.model, session_)));
      bad_losses_ = setting_.restore->scaler().bad_losses();
      if (setting_.restore->has_best_val_loss()) best_val_loss_ = setting_.restore->best_val_loss();
      if (setting_.restore->has_val_loss()) val_loss_ = setting_.restore->val_loss();
    } else if (done_ == 0) {
      RETURN_IF_ERROR(session_.Initialise());
    } else {
      // The buffers and the optimizer's state go on from the step before.
      ASSIGN_OR_RETURN(const auto weights, setting_.weights_before(done_ + 1));
      for (const auto& [index, value] : weights) RETURN_IF_ERROR(session_.Overwrite(index, value));
    }
    if (IsProbe(v1::Probe::NUDGED_TWIN)) Nudge(session_, setting_.probe->nudge());
    return absl::OkStatus();
  }

  absl::Status Start() {
    RETURN_IF_ERROR(Load());
    v1::Report start;
    if (observer_ && done_ == 0) *start.add_observations() = observer_->OfInitialState();
    // Form the audit's groups now, since that needs the coordinator, which may be down later.
    if (spec_.has_audit()) RETURN_IF_ERROR(OpenSession(task_, mesh_.Rotated(1)).status());
    // This barrier keeps the step deadline from starting until the slowest rank has loaded.
    AnyRank(std::array{false});
    start.mutable_ready()->set_steps(spec_.steps());
    start.mutable_ready()->set_arithmetic(spec_.arithmetic());
    start.mutable_ready()->set_most_stages(MostStages(session_.graph()));
    start.mutable_ready()->set_cut_dependence(CutDependence(task_));
    return ReportFromFirstRank(start).status();
  }

  absl::Status EndProfile() {
    v1::Report report;
    *report.add_timelines() = profiler_->timeline();
    profiler_.reset();
    return setting_.report(report).status();
  }

  absl::StatusOr<bool> ReportFromFirstRank(const v1::Report& report) const {
    return mesh_.rank() == 0 ? setting_.report(report) : false;
  }

  // Says, for each flag, whether any rank has it set. Collective.
  template <size_t kCount>
  std::array<bool, kCount> AnyRank(std::array<bool, kCount> flags) const {
    std::array<int64_t, kCount> counts = {};
    std::ranges::copy(flags, counts.begin());
    mesh_.world().SumIntegers(counts);
    std::ranges::copy(counts, flags.begin());
    return flags;
  }

  // The ranks wait for their writers together and in short turns, so that a slow disk is not taken
  // for a stall.
  absl::Status AwaitWriters(absl::StatusOr<bool> (BackgroundWriter::*await)(absl::Duration)) {
    for (const absl::Time limit = SteadyNow() + TransferLimit(task_.CheckpointBytes());;) {
      ASSIGN_OR_RETURN(const bool is_ready, (writer_.*await)(absl::Milliseconds(100)));
      if (!AnyRank(std::array{!is_ready})[0]) return absl::OkStatus();
      if (SteadyNow() < limit) setting_.activity.Advance(done_ + 1);
    }
  }

  // Starts a checkpoint if one is due, and returns whether the attempt ends here.
  absl::StatusOr<bool> BetweenSteps(bool pauses) {
    if (setting_.probe != nullptr) return false;
    RETURN_IF_ERROR(writer_.AwaitIdle(absl::ZeroDuration()).status());
    const int every = spec_.checkpoint().every();
    const bool is_due = is_best_ || (every > 0 ? done_ % every == 0
                                               : Clock::now() - last_save_ > kDefaultSavePeriod);
    const auto [ends, saves] = AnyRank(std::array{pauses, is_due});
    // A device that has gone wrong since the last audit must not get its work saved.
    wants_audit_ = (ends || saves) && spec_.has_audit() && !was_audited_;
    if (wants_audit_) return false;
    if (ends || !saves) return ends;
    RETURN_IF_ERROR(AwaitWriters(&BackgroundWriter::AwaitRoom));
    const std::vector<Item> items = InventoryOf(session_);
    ASSIGN_OR_RETURN(const v1::Checkpoint manifest, StartManifest(items));
    setting_.activity.Advance(done_ + 1);
    writer_.Add(items, std::bind_front(Save, setting_, mesh_.rank(), manifest, v1::Report()));
    last_save_ = Clock::now();
    return false;
  }

  // Returns this rank's part of the manifest, without its shards.
  absl::StatusOr<v1::Checkpoint> StartManifest(const std::vector<Item>& items) const {
    v1::Checkpoint manifest;
    manifest.set_step(done_);
    if (mesh_.rank() != 0) return manifest;
    *manifest.mutable_cut() = spec_.cut();
    if (done_ > 0) manifest.set_lr(LearningRate(spec_.optimizer(), done_, spec_.steps()));
    if (val_loss_) manifest.set_val_loss(*val_loss_);
    if (best_val_loss_) manifest.set_best_val_loss(*best_val_loss_);
    if (const std::optional<Scaler>& scaler = session_.scaler()) {
      manifest.mutable_scaler()->set_exponent(scaler->exponent());
      manifest.mutable_scaler()->set_clean_steps(scaler->clean_steps());
      manifest.mutable_scaler()->set_bad_losses(bad_losses_);
    }
    RETURN_IF_ERROR(DescribeTensors(items, task_.model, manifest));
    return manifest;
  }

  // Whether this is the first rank of its pipeline stage.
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
    // A replay is there to show which operator overflowed.
    if (IsProbe(v1::Probe::REPLAY) && metrics.step() == spec_.steps()) return absl::OkStatus();
    if (observer_) {
      // This step may be the first in which the run differs from the reference.
      observer_->AfterBackward(metrics);
      v1::Report report;
      *report.add_observations() = observer_->EndStep();
      RETURN_IF_ERROR(ReportFromFirstRank(report).status());
    }
    // All ranks fail here together. They first finish any checkpoint, which helps to find the
    // cause.
    RETURN_IF_ERROR(AwaitWriters(&BackgroundWriter::AwaitIdle));
    const bool has_own_means = task_.deal.tiles > 1 && !task_.model.cut_dependence.empty();
    return absl::OutOfRangeError(absl::StrCat(
        "the ", std::isfinite(metrics.loss()) ? "gradient" : "loss", " is not finite; ",
        has_own_means ? "each micro-batch takes its own means, which are NaN if it has no target, "
                        "so follow the job's warning about cut.data. Otherwise "
                      : "",
        metrics.step() == 1 ? "check the data, the initial weights and the model's formulas"
                            : "lower the learning rate, or check the data and the weights"));
  }

  bool IsAudited(int step) const {
    const auto falls_due = [step](int every) { return every > 0 && step % every == 0; };
    return spec_.has_audit() &&
           (wants_audit_ || step == spec_.steps() || falls_due(spec_.audit().every()) ||
            falls_due(spec_.checkpoint().every()) ||
            (spec_.checkpoint().keep_best() && falls_due(spec_.validation().every())));
  }

  absl::StatusOr<v1::StepMetrics> Step(int step) {
    const int64_t rows = spec_.batch_size();
    const TimedScope whole(kCompute, absl::StrCat("step ", step));
    ASSIGN_OR_RETURN(std::vector<Tile> tiles, feeder_->NextStep());
    Tracer* tracer = observer_ ? observer_->BeginStep(step, tiles) : nullptr;
    std::optional<Auditor> auditor;
    was_audited_ = IsAudited(step);
    if (was_audited_) tracer = &auditor.emplace(task_, mesh_, session_, setting_.activity).tracer();
    v1::StepMetrics metrics;
    metrics.set_step(step);
    metrics.set_samples(spec_.batch_size());
    metrics.set_tokens(rows * TokensPerSample(tiles[0]));
    metrics.set_lr(LearningRate(spec_.optimizer(), step, spec_.steps()));
    if (session_.scaler()) metrics.set_loss_scale(session_.scaler()->scale());
    if (step == spec_.steps() && LeadsStage())
      tracker_.emplace(session_.own_graph(), mesh_.device());
    session_.Forward(step, std::move(tiles), {tracker_ ? &*tracker_ : nullptr, tracer});
    session_.Backward();
    CheckNoFallback(mesh_.device());
    if (auditor) RETURN_IF_ERROR(auditor->Check(step));
    metrics.set_targets(session_.targets());
    if (!session_.graph().expert_layers.empty() && metrics.targets() != 0) {
      const RoutingLog routing = session_.Routing();
      AddExpertMetrics(session_.graph(), routing, step == spec_.steps(), metrics);
      if (observer_) observer_->AddRouting(routing);
    }
    const at::Tensor norm = session_.GradientNorm();
    // Unless the host must see the gradients first, it queues the update too before it waits for a
    // GPU. An update from gradients that are not finite is never saved.
    const bool looks_first = observer_ || session_.scaler();
    if (!looks_first) session_.Step(norm, metrics.lr());
    const auto [loss, gradient_norm] = session_.LossAnd(norm);
    metrics.set_loss(loss.mean());
    metrics.set_grad_norm(gradient_norm);
    RETURN_IF_ERROR(CheckFinite(metrics));
    if (observer_) observer_->AfterBackward(metrics);
    if (looks_first) session_.Step(norm, metrics.lr());

    const int every = spec_.validation().has_every() ? spec_.validation().every() : spec_.steps();
    val_loss_.reset();
    is_best_ = false;
    if (task_.validation &&
        (step % every == 0 || (spec_.checkpoint().keep_best() && step == spec_.steps())))
      RETURN_IF_ERROR(Validate(*task_.validation, metrics));
    return metrics;
  }

  absl::Status Validate(const Samples& samples, v1::StepMetrics& metrics) {
    Loss loss;
    Loss accuracy;
    const auto add = [](Loss& total, const Loss& part) {
      total = {total.sum + part.sum, total.count + part.count};
    };
    session_.Eval();
    for (int64_t first = 0; first < samples.size(); first += spec_.batch_size()) {
      const int64_t rows = std::min<int64_t>(spec_.batch_size(), samples.size() - first);
      ASSIGN_OR_RETURN(std::vector<Tile> tiles, feeder_->HeldOut(first, rows));
      setting_.activity.Advance(metrics.step());
      session_.Forward(metrics.step(), std::move(tiles));
      Loss part = session_.loss();
      if (session_.graph().tally) {
        const Loss tally = session_.Accuracy();
        add(accuracy, tally);
        // A loss with further terms, such as a router's, is counted in rows. Its cross-entropy is
        // the mean over all targets only if each batch is weighted by its targets.
        if (!session_.graph().count && tally.count != part.count)
          part = {tally.count > 0 ? part.mean() * tally.count : 0, tally.count};
      }
      add(loss, part);
    }
    session_.Train();
    CheckNoFallback(mesh_.device());

    metrics.set_val_loss(loss.mean());
    if (accuracy.count > 0) metrics.set_val_accuracy(accuracy.mean());
    if (!std::isfinite(loss.mean())) return absl::OkStatus();
    val_loss_ = loss.mean();
    is_best_ = spec_.checkpoint().keep_best() && (!best_val_loss_ || val_loss_ < best_val_loss_);
    if (is_best_) best_val_loss_ = val_loss_;
    return absl::OkStatus();
  }

  int64_t TokensPerSample(const Tile& tile) const {
    const std::vector<Input>& inputs = session_.graph().inputs;
    const auto ids = std::ranges::find(inputs, "input_ids", &Input::name);
    return ids == inputs.end() ? 0 : tile.inputs[ids - inputs.begin()].numel() / tile.rows;
  }

  // Saves the attempt's last step. Training has ended, so this needs no snapshot.
  absl::Status Finish() {
    RETURN_IF_ERROR(AwaitWriters(&BackgroundWriter::AwaitIdle));
    const std::vector<Item> items = InventoryOf(session_);
    v1::Report report;
    if (done_ == spec_.steps()) {
      const uint64_t fingerprint =
          JointFingerprint(mesh_, SubjectsOf(items, {Item::kParameter, Item::kConstant,
                                                     Item::kWrittenBuffer, Item::kOptimizerState}));
      if (mesh_.rank() == 0) report.set_fingerprint(fingerprint);
    }
    setting_.activity.LiftDeadline();
    if (tracker_)
      (*report.add_memory() = tracker_->Summarised()).set_stage(mesh_.coordinate(kPipelineAxis));
    const MemoryUse peaks = PeakMemory(mesh_.device());
    report.add_peak_memory_bytes(peaks.total_bytes);
    report.add_peak_tensor_bytes(peaks.tensor_bytes);
    if (setting_.probe != nullptr) {
      observer_->AddTrace(report);
      return setting_.report(report).status();
    }
    ASSIGN_OR_RETURN(v1::Checkpoint manifest, StartManifest(items));
    return Save(setting_, mesh_.rank(), std::move(manifest), std::move(report), items);
  }

  const Task& task_;
  const v1::JobSpec& spec_;
  const Mesh& mesh_;
  const TrainerSetting& setting_;
  Session& session_;
  int done_;  // The last finished step.
  std::optional<Feeder> feeder_;
  std::optional<StepObserver> observer_;
  std::optional<LayerTracker> tracker_;
  std::optional<Profiler> profiler_;
  int bad_losses_ = 0;        // How many steps in a row had a loss that was not finite.
  bool was_audited_ = false;  // Whether the last step was audited.
  bool wants_audit_ = false;  // Whether the next step must be, so that it can be saved.
  Clock::time_point last_save_;
  // The validation loss of the last step, and the lowest so far under `keep_best`.
  std::optional<double> val_loss_;
  std::optional<double> best_val_loss_;
  bool is_best_ = false;  // Whether the last step has lowered that.
  BackgroundWriter& writer_ = setting_.writer;
};

}  // namespace

absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, OpenSession(task, mesh));
  return Trainer(task, mesh, *session, setting).Run();
}

}  // namespace lockstep
