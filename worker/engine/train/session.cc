#include "worker/engine/train/session.h"

#include <ATen/ops/zeros.h>

#include "common/status.h"
#include "worker/engine/comm/timed_scope.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

// Fills in the defaults, and checks the options against the mesh and the model.
Session::Options Completed(Session::Options options, const Mesh& mesh, const Graph& graph) {
  const auto size = [&](const char* axis) { return mesh.axes()[mesh.AxisOf(axis)].size; };
  const Deal& deal = options.deal;
  TORCH_CHECK(deal.replicate == size(kReplicateAxis) && deal.shard == size(kShardAxis),
              "options.deal has replicate=", deal.replicate, " and shard=", deal.shard,
              ", but the mesh has ", size(kReplicateAxis), " and ", size(kShardAxis));
  TORCH_CHECK(
      deal.expert == 1 || (deal.shard % deal.expert == 0 && deal.reduction_group_size() > 1),
      "options.deal.expert must divide its shard, and needs sharded gradients");
  TORCH_CHECK(deal.tiles >= deal.reduction_groups(), "options.deal has ", deal.tiles,
              " micro-batches, but this mesh needs at least ", deal.reduction_groups());
  TORCH_CHECK(options.slices[kTensorCut] >= size(kTensorAxis) &&
                  options.slices[kSpatialCut] >= size(kSpatialAxis),
              "options.slices must give each rank along the tensor and the spatial axis a slice");
  if (options.stages.empty()) options.stages = {0, static_cast<int>(graph.units.size())};
  TORCH_CHECK(std::ssize(options.stages) == size(kPipelineAxis) + 1, "the mesh has ",
              size(kPipelineAxis), " pipeline stages, so options.stages needs the first unit of ",
              "each and then the number of units");
  if (options.rules.empty()) {
    TORCH_CHECK(
        options.optimizer.groups().empty() && !options.optimizer.has_muon(),
        "options.optimizer has groups or muon; set options.rules to the result of ApplyGroups");
    options.rules.assign(graph.state.size(), {.weight_decay = WeightDecay(options.optimizer)});
  }
  TORCH_CHECK(options.rules.size() == graph.state.size(), "options.rules has ",
              options.rules.size(), " entries, but the model has ", graph.state.size(), " tensors");
  return options;
}

Part UncutPart(const Model& model, const Session::Options& options) {
  TORCH_CHECK((options.slices == PerAxis<int>{1, 1}),
              "with options.slices, give the session this rank's part from Partition");
  absl::StatusOr<Part> part = Partition(model, {}, {}, {TileRange{0, 1}, TileRange{0, 1}});
  TORCH_CHECK(part.ok(), part.status().message());
  return *std::move(part);
}

PassRunner::Options PassOptionsOf(const Session::Options& options) {
  std::vector<int64_t> frozen_steps;
  for (const ParameterRule& rule : options.rules) frozen_steps.push_back(rule.frozen_steps);
  return {.is_ordered = options.is_ordered,
          .seed = options.seed,
          .autocast = options.autocast,
          .broadcasts_buffers = options.broadcasts_buffers,
          .recomputes = options.savers.recomputes,
          .prefetches = options.savers.prefetches,
          .frozen_steps = std::move(frozen_steps),
          .capture = options.recorder};
}

}  // namespace

Session::Session(const Mesh& mesh, const Model& model, Part part, const Options& options)
    : model_(model),
      options_(Completed(options, mesh, model.graph)),
      layout_(mesh, model.graph, std::move(part), options_.deal, options_.stages, options_.slices),
      state_(layout_,
             BucketsOf(layout_.part.graph, layout_.flow, options_.deal.ranks(), options_.savers,
                       options_.autocast.has_value()),
             options_.autocast, options_.seed),
      gradients_(state_),
      optimizer_(state_, options_.optimizer, options_.rules,
                 options_.autocast == at::kHalf ? std::optional(Scaler()) : std::nullopt),
      passes_(state_, gradients_, PassOptionsOf(options_)) {}

Session::Session(const Mesh& mesh, const Model& model, const Options& options)
    : Session(mesh, model, UncutPart(model, options), options) {}

absl::Status Session::Initialise() {
  std::vector<Start> starts;
  for (const InitialValue& value : model_.initial) starts.push_back({{value}});
  return Load(starts, Scaler());
}

absl::Status Session::Load(const std::vector<Start>& starts, const Scaler& scaler) {
  TORCH_CHECK(starts.size() == graph().state.size(), "Load needs a start for each of the model's ",
              graph().state.size(), " tensors, not ", starts.size());
  if (optimizer_.scaler()) optimizer_.set_scaler(scaler);
  for (int index = 0; index < std::ssize(starts); ++index) {
    RETURN_IF_ERROR(state_.Load(index, starts[index].copies));
    RETURN_IF_ERROR(optimizer_.Load(index, starts[index].updates, starts[index].optimizer_state));
  }
  return absl::OkStatus();
}

void Session::CheckIdle(std::string_view attempt) const {
  TORCH_CHECK(!awaits_backward_, attempt,
              " came while a training forward awaits its backward; call Backward first");
}

void Session::Eval() {
  CheckIdle("a switch to eval mode");
  is_training_ = false;
  passes_.DropCudaGraph();
}

void Session::set_sync(bool syncs) {
  CheckIdle("a switch of sync");
  TORCH_CHECK(syncs || options_.deal.expert == 1, "sync cannot be off with an expert axis");
  syncs_ = syncs;
}

void Session::Forward(int64_t step, std::vector<Tile> tiles, Followers followers) {
  CheckIdle("a second forward");
  TORCH_CHECK(tiles.size() == own_tiles().size(), "the rank runs ", own_tiles().size(),
              " micro-batches, not ", tiles.size());
  awaits_backward_ = is_training_;
  passes_.Start({step, is_training_, syncs_, scaler() ? scaler()->scale() : 1, followers},
                std::move(tiles));
  if (!is_training_) passes_.Finish();
}

void Session::Backward() {
  TORCH_CHECK(std::exchange(awaits_backward_, false),
              "a backward needs a training forward before it");
  passes_.Finish();
}

at::Tensor Session::GradientNorm() const {
  std::vector<Share> shares;
  for (auto& [index, share] : gradients_.Shares()) shares.push_back(std::move(share));
  return TotalNorm(layout_.mesh, shares);
}

void Session::ZeroGradients() {
  CheckIdle("a call to drop the gradients");
  gradients_.Clear();
}

void Session::Step(const at::Tensor& norm, double learning_rate) {
  CheckIdle("a step");
  const TimedScope timed(kCompute, "optimizer");
  optimizer_.Step(gradients_, norm, learning_rate);
  gradients_.Clear();
}

int64_t Session::FingerprintOfLocalGradients() const {
  const at::Tensor hash = at::zeros({}, at::TensorOptions(at::kLong).device(layout_.mesh.device()));
  for (const auto& [entry, gradient] : gradients_.by_entry())
    AddFingerprint(gradient.local(), 0, hash);
  return hash.item<int64_t>();
}

Share Session::ShareOfOptimizerState(int index, size_t slot) const {
  return state_.ShareOf(index, [&](int entry) { return optimizer_.Slot(entry, slot); });
}

}  // namespace lockstep
