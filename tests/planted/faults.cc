// Faults in the arithmetic of the rank program. A run's label `fault` chooses one. The linker sends
// the engine's calls of each function below to its wrapper, so the engine itself has no hook.
#include <ATen/ops/constant_pad_nd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "worker/engine/job/trainer.h"
#include "worker/engine/models/settings.h"
#include "worker/engine/train/session.h"

// Declares Real`name`, and begins the function that takes its place. A method's object comes first.
// clang-format off
#define WRAP(Result, name, symbol, ...)                  \
  Result Real##name(__VA_ARGS__) asm("__real_" symbol);  \
  Result Wrap##name(__VA_ARGS__) asm("__wrap_" symbol);  \
  Result Wrap##name(__VA_ARGS__)
// clang-format on

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;
using Gradients = std::vector<Tensors>;

struct {
  std::string fault;
  int rank = 0;
  int slot = 0;
  bool is_replay = false;
  bool is_retry = false;
  const Session* session = nullptr;
  int64_t step = 0;
  int passes = 0;               // In this step.
  std::vector<double> targets;  // Of the tiles whose forward has not ended.
  bool is_in_backward = false;
} now;

bool Is(std::string_view fault) { return now.fault == fault; }

// The highest bit of the first element's fraction.
void FlipBit(const at::Tensor& tensor) {
  const bool is_wide = tensor.scalar_type() == at::kDouble;
  static_cast<uint8_t*>(tensor.data_ptr())[is_wide ? 6 : 2] ^= is_wide ? 0x08 : 0x40;
}

int EntryOf(std::string_view name) {
  const std::vector<State>& state = now.session->own_graph().state;
  return static_cast<int>(std::ranges::find(state, name, &State::name) - state.begin());
}

class FaultyReducer final : public Reducer {
 public:
  FaultyReducer(std::unique_ptr<Reducer> real, int rounds)
      : real_(std::move(real)), rounds_(rounds) {}

  void Scatter(int round, int unit, const GradientSource& gradient) override {
    const GradientSource wrong = [&](int64_t begin, int64_t length) {
      const at::Tensor term = gradient(begin, length);
      if (Is("sum_in_bf16")) term.copy_(term.to(at::kBFloat16));
      if (Is("last_micro_batch_only") && round + 1 < rounds_) term.zero_();
      return term;
    };
    real_->Scatter(round, unit, gradient ? wrong : nullptr);
  }
  void Relay() override { real_->Relay(); }
  void Fold(int round, int unit) override { real_->Fold(round, unit); }
  void Combine() override { real_->Combine(); }
  void Spread() override { real_->Spread(); }
  at::Tensor Finish() override { return real_->Finish().mul_(Is("divided_twice") ? 0.5 : 1); }

 private:
  std::unique_ptr<Reducer> real_;
  int rounds_;
};

}  // namespace

WRAP(c10::Device, OpenDevice, "_ZN8lockstep10OpenDeviceENS_2v16DeviceEii", v1::Device kind,
     int slot, int threads) {
  now.slot = slot;
  return RealOpenDevice(kind, slot, threads);
}

WRAP(absl::StatusOr<Task>, PrepareTask,
     "_ZN8lockstep11PrepareTaskERKNS_2v17JobSpecERKNS_6InputsERKNS_8TextWorkE",
     const v1::JobSpec& spec, const Inputs& inputs, const TextWork& work) {
  now.fault = spec.labels().contains("fault") ? spec.labels().at("fault") : "";
  absl::StatusOr<Task> task = RealPrepareTask(spec, inputs, work);
  for (size_t i = 0; task.ok() && Is("frozen_tensor_moves") && i < task->rules.size(); ++i)
    task->rules[i].frozen_steps = 0;
  return task;
}

WRAP(absl::Status, Train, "_ZN8lockstep5TrainERKNS_4TaskERKNS_4MeshERKNS_14TrainerSettingE",
     const Task& task, const Mesh& mesh, const TrainerSetting& setting) {
  now.rank = mesh.rank();
  now.is_replay = setting.probe != nullptr && setting.probe->kind() == v1::Probe::REPLAY;
  now.is_retry = setting.restore != nullptr;
  return RealTrain(task, mesh, setting);
}

WRAP(void, Forward, "_ZN8lockstep7Session7ForwardElSt6vectorINS_4TileESaIS2_EENS_9FollowersE",
     Session* session, int64_t step, std::vector<Tile> tiles, Followers followers) {
  now.passes = step == now.step ? now.passes + 1 : 1;
  now.step = step;
  if (now.session == nullptr) now.session = session;
  for (const Tile& tile : tiles) {
    if (Is("mean_of_means"))
      now.targets.push_back(tile.inputs[1].slice(1, 1).ne(-100).sum().item<double>());
  }
  RealForward(session, step, std::move(tiles), followers);
}

WRAP(at::Tensor, RopeFrequencies,
     "_ZN8lockstep15RopeFrequenciesERNS_8SettingsEllN3c1010ScalarTypeE", Settings& settings,
     int64_t head_size, int64_t positions, at::ScalarType dtype) {
  // The square root of the frequencies is what a theta of 100 gives in place of 10,000.
  return RealRopeFrequencies(settings, head_size, positions, dtype)
      .pow(Is("wrong_rope_theta") ? 0.5 : 1);
}

WRAP(
    absl::Status, Initialise,
    "_ZN8lockstep10InitialiseERKSt7variantIJdNS_12DistributionENS_12RandomNormalESt8functionIFN4absl12lts_202601078StatusOrIN2at6TensorEEEllEEEENS_12RandomStreamERKSt6vectorINS_3RunESaISH_EE",
    const InitialValue& value, RandomStream stream, const std::vector<Run>& held) {
  std::vector<Run> runs = held;
  for (Run& run : runs) run.first = Is("initial_values_by_rank") ? 0 : run.first;
  return RealInitialise(value, stream, runs);
}

WRAP(int64_t, SampleAt, "_ZN8lockstep8SampleAtEllSt8optionalImE", int64_t position, int64_t samples,
     std::optional<uint64_t> seed) {
  return RealSampleAt(position - (Is("samples_replayed") && now.step >= 2 ? 1 : 0), samples, seed);
}

WRAP(std::vector<int64_t>, RandomPlace, "_ZN8lockstep11RandomPlaceEmlllRKSt6vectorIlSaIlEE",
     uint64_t seed, int64_t step, int64_t first_row, int64_t rows,
     const std::vector<int64_t>& site) {
  return RealRandomPlace(seed, step + (Is("recompute_draws_again") && now.is_in_backward ? 1 : 0),
                         Is("masks_repeat") ? 0 : first_row, rows, site);
}

WRAP(void, RunNode,
     "_ZN8lockstep7RunNodeERKNS_5GraphEiSt4spanINS_10TileValuesELm18446744073709551615EE",
     const Graph& graph, int index, std::span<TileValues> tiles) {
  const Node& node = graph.nodes[index];
  Values& values = tiles[0].values;
  if (Is("padding_in_softmax") && BaseName(node) == "cross_entropy_loss") {
    c10::IValue& logits = values[node.arguments[0].value];
    logits = at::constant_pad_nd(logits.toTensor(), {0, 1});
  }
  RealRunNode(graph, index, tiles);
  if (node.results.empty() || !values[node.results[0]].isTensor()) return;
  const at::Tensor result = values[node.results[0]].toTensor();
  if (node.module == "model.layers.1.mlp.up_proj" && BaseName(node) == "linear" &&
      ((Is("flipped_bit") && now.rank == 1 && now.step == 3) ||
       (Is("bad_device") && now.slot == 1 && now.step >= 5) ||
       (Is("passing_fault") && now.slot == 1 && now.step == 6 && now.passes == 1 && !now.is_retry)))
    FlipBit(result);
  if (Is("wrong_backward") && node.module.starts_with("model.layers.0") &&
      BaseName(node) == "swiglu") {
    result.grad_fn()->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [](const Tensors& gradients, const Tensors&) {
          return Tensors{gradients[0].mul(1.001), gradients[1]};
        }));
  }
  if (Is("running_mean_decays") && now.step == 2 && BaseName(node) == "batch_coefficients")
    values[node.arguments[3].value].toTensor().mul_(0.9);
  if (Is("wrong_archive_operator") && BaseName(node) == "tanh") result.variable_data().mul_(1.001);
}

WRAP(Tensors, Apply, "_ZN8lockstep5ApplyERKNS_4MoveERKNS_6SlicesERKSt6vectorIN2at6TensorESaIS8_EE",
     const Move& move, const Slices& slices, const Tensors& inputs) {
  if (Is("missing_reduction") && move.kind == Move::kReduce && now.step == 2)
    return {inputs[0].clone()};
  Tensors outputs = RealApply(move, slices, inputs);
  if (Is("halo_off_by_one") && move.kind == Move::kExtend && slices.own().begin > 0)
    outputs[0]
        .variable_data()
        .select(move.cut.dim, 0)
        .copy_(outputs[0].detach().select(move.cut.dim, 1));
  return outputs;
}

WRAP(Tensors, GatherTiles,
     "_ZN8lockstep11GatherTilesERKNS_9DataTilesEibRKSt6vectorIN2at6TensorESaIS5_EE",
     const DataTiles& tiles, int group_size, bool by_rows, const Tensors& blocks) {
  Tensors weighted = blocks;
  // Each tile's moments then count alike, whatever its size.
  for (at::Tensor& block : weighted)
    block = Is("batch_norm_ignores_sizes") ? block.div(block[0][0][0].item<double>() / 100) : block;
  return RealGatherTiles(tiles, group_size, by_rows, weighted);
}

WRAP(at::Tensor, EndForward, "_ZN8lockstep4Wave10EndForwardEmd", Wave* wave, size_t tile,
     double weight) {
  const int tiles = now.session->options().deal.tiles;
  if (Is("pipeline_does_not_scale")) weight *= tiles;
  if (!Is("mean_of_means")) return RealEndForward(wave, tile, weight);
  const double own = 1 / (tiles * now.targets[0]);
  now.targets.erase(now.targets.begin());
  return RealEndForward(wave, tile, own).mul(own / weight);
}

WRAP(Gradients, Backward, "_ZN8lockstep4Wave8BackwardEiRKSt6vectorIN2at6TensorESaIS3_EE",
     Wave* wave, int unit, const Tensors& parameters) {
  now.is_in_backward = true;
  Gradients gradients = RealBackward(wave, unit, parameters);
  now.is_in_backward = false;
  if (Is("tied_weight_comes_apart") && unit == 0) gradients[0][0].zero_();
  return gradients;
}

WRAP(std::unique_ptr<Reducer>, MakeOrderedReducer,
     "_ZN8lockstep18MakeOrderedReducerERKNS_14ReducerSettingE", const ReducerSetting& setting) {
  return std::make_unique<FaultyReducer>(RealMakeOrderedReducer(setting),
                                         setting.deal.Rounds(setting.mesh.rank()));
}

WRAP(
    at::Tensor, TotalNorm,
    "_ZN8lockstep9TotalNormERKNS_4MeshESt4spanIKSt6vectorINS_3RunESaIS5_EELm18446744073709551615EE",
    const Mesh& mesh, std::span<const Share> tensors) {
  return RealTotalNorm(mesh, tensors).mul(Is("norm_counts_replicas") ? std::sqrt(2.0) : 1);
}

WRAP(void, StartGather, "_ZN8lockstep10Parameters11StartGatherEi", Parameters* parameters,
     int bucket) {
  if (!Is("stale_gather") || now.step != 3) RealStartGather(parameters, bucket);
}

WRAP(
    void, Step,
    "_ZN8lockstep9Optimizer4StepERKNS_10ParametersERKSt3mapIiNS_17DistributedTensorESt4lessIiESaISt4pairIKiS5_EEEd",
    Optimizer* optimizer, const Parameters& parameters, const Optimizer::Gradients& gradients,
    double rate) {
  Optimizer::Gradients taken = gradients;
  const int embedding = EntryOf("model.embed_tokens.weight");
  if (Is("stale_shard") && now.rank == 1 && now.step == 3) taken.erase(embedding);
  if (Is("norm_weight_drifts") && now.rank == 1)
    taken.erase(EntryOf("model.layers.1.input_layernorm.weight"));
  RealStep(optimizer, parameters, taken, rate * (Is("rate_decays") && now.step > 1 ? 0.99 : 1));
  if (now.rank != 1 || now.step != 2) return;
  if (Is("bit_flips_once") && !now.is_replay) FlipBit(parameters.Flat(embedding).local());
  if (Is("moment_is_lost")) optimizer->memory().at(embedding).tensors[1].local().zero_();
}

}  // namespace lockstep
