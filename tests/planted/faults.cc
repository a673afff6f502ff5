// A rank program with faults in its arithmetic, of which a run's label `fault` chooses one.
//
// The engine has no hook for this. It is linked as a shared library, and this program defines some
// of the engine's functions again. The dynamic linker sends all calls to these definitions, which
// call the real ones.
#include <ATen/ops/constant_pad_nd.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "worker/engine/data/order.h"
#include "worker/engine/device/device.h"
#include "worker/engine/job/trainer.h"
#include "worker/engine/models/language/rope.h"
#include "worker/engine/ops/experts/service.h"
#include "worker/engine/ops/operators.h"
#include "worker/engine/train/session.h"

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;
using TileGradients = std::vector<Tensors>;

struct {
  std::string fault;
  int rank = 0;
  int slot = 0;
  bool is_replay = false;
  bool is_retry = false;
  const Session* session = nullptr;
  int64_t step = 0;
  int passes = 0;               // In this step.
  std::vector<double> targets;  // The counts of the micro-batches whose forward has not ended.
  bool is_in_backward = false;
} now;

// Takes a pointer to a function or a non-virtual method that is defined below, and returns a
// pointer to the engine's own definition. Either kind of pointer starts with the address of the
// code.
template <typename Pointer>
Pointer Real(Pointer planted) {
  void* address = nullptr;
  std::memcpy(static_cast<void*>(&address), static_cast<const void*>(&planted), sizeof(address));
  Dl_info symbol = {};
  TORCH_CHECK(dladdr(address, &symbol) != 0 && symbol.dli_sname != nullptr, "it is not exported");
  address = dlsym(RTLD_NEXT, symbol.dli_sname);
  TORCH_CHECK(address != nullptr, "the engine does not define ", symbol.dli_sname);
  std::memcpy(static_cast<void*>(&planted), static_cast<const void*>(&address), sizeof(address));
  return planted;
}

bool Is(std::string_view fault) { return now.fault == fault; }

// Flips the highest bit of the first element's fraction.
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

  void ReduceScatter(int round, int unit, const GradientSource& gradient) override {
    const GradientSource wrong = [&](size_t subtree, int64_t begin, int64_t length) {
      const at::Tensor term = gradient(subtree, begin, length);
      if (Is("sum_in_bf16")) term.copy_(term.to(at::kBFloat16));
      if (Is("last_micro_batch_only") && round + 1 < rounds_) term.zero_();
      return term;
    };
    real_->ReduceScatter(round, unit, gradient ? wrong : nullptr);
  }
  void StartSecondHop() override { real_->StartSecondHop(); }
  void Accumulate(int round, int unit) override { real_->Accumulate(round, unit); }
  void ReduceAcrossGroups() override { real_->ReduceAcrossGroups(); }
  void AllGatherTotal() override { real_->AllGatherTotal(); }
  at::Tensor Finish() override {
    const bool is_off = (Is("off_from_step_12") && now.step >= 12) ||
                        (Is("off_from_step_45") && now.step >= 45) ||
                        (Is("differs_and_overflows") && now.step >= 2);
    return real_->Finish().mul_(Is("divided_twice") ? 0.5 : is_off ? 1.001 : 1);
  }

 private:
  std::unique_ptr<Reducer> real_;
  int rounds_;
};

}  // namespace

c10::Device OpenDevice(v1::Device kind, int slot, int threads) {
  static const auto real = Real(&OpenDevice);
  now.slot = slot;
  return real(kind, slot, threads);
}

absl::StatusOr<Task> PrepareTask(const v1::JobSpec& spec, const Inputs& inputs,
                                 const TextWork& work) {
  static const auto real = Real(&PrepareTask);
  now.fault = spec.labels().contains("fault") ? spec.labels().at("fault") : "";
  absl::StatusOr<Task> task = real(spec, inputs, work);
  for (size_t i = 0; task.ok() && Is("frozen_tensor_moves") && i < task->rules.size(); ++i)
    task->rules[i].frozen_steps = 0;
  return task;
}

absl::Status Train(const Task& task, const Mesh& mesh, const TrainerSetting& setting) {
  static const auto real = Real(&Train);
  now.rank = mesh.rank();
  now.is_replay = setting.probe != nullptr && setting.probe->kind() == v1::Probe::REPLAY;
  now.is_retry = setting.restore != nullptr;
  return real(task, mesh, setting);
}

void Session::Forward(int64_t step, std::vector<Tile> tiles, Followers followers) {
  static const auto real = Real(&Session::Forward);
  now.passes = step == now.step ? now.passes + 1 : 1;
  now.step = step;
  if (now.session == nullptr) now.session = this;
  for (const Tile& tile : tiles) {
    if (Is("mean_of_means"))
      now.targets.push_back(tile.inputs[1].slice(1, 1).ne(-100).sum().item<double>());
  }
  (this->*real)(step, std::move(tiles), followers);
}

Rope ReadRope(Settings& settings, int64_t head_size, int64_t positions, at::ScalarType dtype) {
  static const auto real = Real(&ReadRope);
  Rope rope = real(settings, head_size, positions, dtype);
  // The square root of the frequencies is what a theta of 100 gives in place of 10,000.
  rope.frequencies = rope.frequencies.pow(Is("wrong_rope_theta") ? 0.5 : 1);
  return rope;
}

absl::Status Initialise(const InitialValue& value, RandomStream stream,
                        const std::vector<ElementRange>& held) {
  static const auto real = Real(&Initialise);
  Share ranges = held;
  for (ElementRange& range : ranges) range.first = Is("initial_values_by_rank") ? 0 : range.first;
  return real(value, stream, ranges);
}

int64_t SampleAt(int64_t position, int64_t samples, std::optional<uint64_t> seed) {
  static const auto real = Real(&SampleAt);
  return real(position - (Is("samples_replayed") && now.step >= 2 ? 1 : 0), samples, seed);
}

std::vector<int64_t> RandomPlace(uint64_t seed, int64_t step, int64_t first_row, int64_t rows,
                                 const std::vector<int64_t>& site) {
  static const auto real = Real(&RandomPlace);
  return real(seed, step + (Is("recompute_draws_again") && now.is_in_backward ? 1 : 0),
              Is("masks_repeat") ? 0 : first_row, rows, site);
}

void RunNode(const Graph& graph, int index, std::span<TileValues> tiles) {
  static const auto real =
      Real(static_cast<void (*)(const Graph&, int, std::span<TileValues>)>(&RunNode));
  const Node& node = graph.nodes[index];
  Values& values = tiles[0].values;
  if (Is("padding_in_softmax") && BaseName(node) == "cross_entropy_loss") {
    c10::IValue& logits = values[node.arguments[0].value];
    logits = at::constant_pad_nd(logits.toTensor(), {0, 1});
  }
  real(graph, index, tiles);
  if (node.results.empty() || !values[node.results[0]].isTensor()) return;
  const at::Tensor result = values[node.results[0]].toTensor();
  if (node.module == "model.layers.1.mlp.up_proj" && BaseName(node) == "linear" &&
      ((Is("flipped_bit") && now.rank == 1 && now.step == 3) ||
       (Is("bad_device") && now.slot == 1 && now.step >= 5) ||
       (Is("passing_fault") && now.slot == 1 && now.step == 6 && now.passes == 1 && !now.is_retry)))
    FlipBit(result);
  if (node.module == "model.layers.1.mlp.up_proj" && BaseName(node) == "linear" && now.step == 5) {
    if (Is("overflows") || Is("differs_and_overflows")) result.variable_data().fill_(INFINITY);
    if (Is("crashes")) std::_Exit(1);
  }
  if (Is("wrong_backward") && node.module.starts_with("model.layers.0") &&
      BaseName(node) == "swiglu") {
    result.grad_fn()->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [](const Tensors& gradients, const Tensors&) {
          return Tensors{gradients[0].mul(1.001), gradients[1]};
        }));
  }
  if (Is("running_mean_decays") && now.step == 2 && BaseName(node) == "batch_coefficients")
    values[node.arguments[3].value].toTensor().mul_(0.9);
  if (Is("near_tie_flips") && now.step == 2 && BaseName(node) == "topk" &&
      node.module == "model.layers.1.mlp.gate") {
    // The first token gives up its last choice for the expert that it likes least.
    values[node.results[1]].toTensor().variable_data()[0][-1].copy_(
        values[node.arguments[0].value].toTensor().detach()[0].argmin());
  }
  if (Is("wrong_archive_operator") && BaseName(node) == "tanh") result.variable_data().mul_(1.001);
}

Tensors Apply(const Move& move, const Slices& slices, const Tensors& inputs) {
  static const auto real = Real(&Apply);
  if (Is("missing_reduction") && move.kind == Move::kReduce && now.step == 2)
    return {inputs[0].clone()};
  if (Is("slice_gradients_not_summed") && move.kind == Move::kReduce && now.is_in_backward)
    return {inputs[0].clone()};
  Tensors outputs = real(move, slices, inputs);
  if (Is("positions_start_again") && move.kind == Move::kSplit && move.cut.is_of_tokens &&
      inputs[0].dim() == 4 && slices.own().begin > 0)
    outputs[0].variable_data().copy_(inputs[0].narrow(2, 0, outputs[0].size(2)));
  if (Is("slices_out_of_order") && move.kind == Move::kRecut && move.cut.is_of_tokens &&
      slices.own().begin > 0)
    outputs[0].variable_data().copy_(outputs[0].detach().roll(slices.TokensOf(0), 2));
  if (Is("halo_off_by_one") && move.kind == Move::kExtend && slices.own().begin > 0)
    outputs[0]
        .variable_data()
        .select(move.cut.dim, 0)
        .copy_(outputs[0].detach().select(move.cut.dim, 1));
  return outputs;
}

void PlaceTokens(const Slices& slices, std::vector<int64_t>& place) {
  static const auto real = Real(&PlaceTokens);
  const bool is_of_tokens = place.size() > 7 && place.end()[-3] == 0;
  real(slices, place);
  if (Is("slices_draw_alike") && is_of_tokens) place.back() = 0;
}

at::Tensor ExpertService::Forward(const at::Tensor& routed, const Tensors& stacks) {
  static const auto real = Real(&ExpertService::Forward);
  const at::Tensor results = (this->*real)(routed, stacks);
  if (Is("token_is_dropped") && now.rank == 1) results[-1].zero_();
  return results;
}

Tensors ExpertService::Backward(const at::Tensor& gradient, const Tensors& stacks) {
  static const auto real = Real(&ExpertService::Backward);
  Tensors gradients = (this->*real)(gradient, stacks);
  if (Is("expert_gradients_averaged")) gradients[3].div_(peers_.size());
  if (Is("gradient_does_not_return")) gradients[0].slice(0, sent_[0]).zero_();
  return gradients;
}

const std::vector<int64_t>& BatchLoads::Take(const std::vector<int64_t>& loads) {
  static const auto real = Real(&BatchLoads::Take);
  static std::vector<int64_t> taken;
  taken = (this->*real)(loads);
  if (Is("loads_of_one_micro_batch")) taken = loads;
  return taken;
}

Tensors GatherTiles(const DataTiles& tiles, int group_size, bool by_rows, const Tensors& blocks) {
  static const auto real = Real(&GatherTiles);
  Tensors weighted = blocks;
  // Each micro-batch's moments then count alike, whatever its size.
  for (at::Tensor& block : weighted)
    block = Is("batch_norm_ignores_sizes") ? block.div(block[0][0][0].item<double>() / 100) : block;
  return real(tiles, group_size, by_rows, weighted);
}

at::Tensor TileGroup::EndForward(size_t tile, double weight) {
  static const auto real = Real(&TileGroup::EndForward);
  const int tiles = now.session->options().deal.tiles;
  if (Is("pipeline_does_not_scale")) weight *= tiles;
  if (!Is("mean_of_means")) return (this->*real)(tile, weight);
  const double own = 1 / (tiles * now.targets[0]);
  now.targets.erase(now.targets.begin());
  return (this->*real)(tile, own).mul(own / weight);
}

TileGradients TileGroup::Backward(int unit, const Tensors& parameters) {
  static const auto real = Real(&TileGroup::Backward);
  now.is_in_backward = true;
  TileGradients gradients = (this->*real)(unit, parameters);
  now.is_in_backward = false;
  if (Is("tied_weight_comes_apart") && unit == 0) gradients[0][0].zero_();
  return gradients;
}

std::unique_ptr<Reducer> MakeOrderedReducer(const ReducerSetting& setting) {
  static const auto real = Real(&MakeOrderedReducer);
  return std::make_unique<FaultyReducer>(real(setting), setting.deal.Rounds(setting.mesh.rank()));
}

at::Tensor TotalNorm(const Mesh& mesh, std::span<const Share> tensors) {
  static const auto real = Real(&TotalNorm);
  return real(mesh, tensors).mul(Is("norm_counts_replicas") ? std::sqrt(2.0) : 1);
}

void Parameters::StartGather(int bucket) {
  static const auto real = Real(&Parameters::StartGather);
  if (!Is("stale_gather") || now.step != 3) (this->*real)(bucket);
}

void Optimizer::Update(const Gradients& gradients, double learning_rate) {
  static const auto real = Real(&Optimizer::Update);
  const int embedding = EntryOf("model.embed_tokens.weight");
  at::Tensor stale;
  if (Is("stale_shard") && now.rank == 1 && now.step == 3)
    stale = state_.parameters().Flat(embedding).local();
  if (Is("norm_weight_drifts") && now.rank == 1)
    stale = state_.parameters().Flat(EntryOf("model.layers.1.input_layernorm.weight")).local();
  const at::Tensor before = stale.defined() ? stale.clone() : stale;
  (this->*real)(gradients, learning_rate * (Is("rate_decays") && now.step > 1 ? 0.99 : 1));
  if (stale.defined()) stale.copy_(before);
  if (now.rank != 1 || now.step != 2) return;
  if (Is("bit_flips_once") && !now.is_replay) FlipBit(state_.parameters().Flat(embedding).local());
  if (Is("moment_is_lost")) Slot(embedding, 1).local().zero_();
}

}  // namespace lockstep
