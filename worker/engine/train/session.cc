#include "worker/engine/train/session.h"

#include <bit>

#include "common/status.h"
#include "worker/engine/observe/measure.h"
#include "worker/engine/train/executor.h"

namespace lockstep {

Session::Session(Mesh& mesh, const Model& model, const Options& options)
    : mesh_(mesh),
      model_(model),
      options_(options),
      flow_(model.graph),
      own_tiles_(options.deal.TilesOf(mesh.rank())),
      parameters_(mesh, model.graph, flow_, options.deal),
      buffers_(mesh, model.graph, options.deal),
      optimizer_(options.optimizer, options.rules) {
  if (const std::optional<ValueId> count = model.graph.count) {
    std::optional<std::vector<int>> nodes = DataOnlySlice(model.graph, *count);
    if (!nodes) throw std::logic_error("the loss's count does not follow from the inputs");
    count_nodes_ = *std::move(nodes);
  }
  for (const Pass pass : {Pass::kForwardOnly, Pass::kForwardAndBackward}) {
    schedules_[pass] = Schedule(parameters_.buckets(), static_cast<int>(flow_.units.size()),
                                options.deal, mesh.rank(), pass);
  }
}

absl::Status Session::Initialise() {
  for (int index = 0; index < std::ssize(graph().state); ++index) {
    const RandomStream stream(options_.seed, /*step=*/0, /*site=*/index);
    const InitialValue& value = model_.initial[index];
    if (graph().state[index].role == State::kParameter) {
      RETURN_IF_ERROR(lockstep::Initialise(value, stream, parameters_.Flat(index)));
    }
    for (int copy = 0; copy < buffers_.Copies(index); ++copy) {
      RETURN_IF_ERROR(lockstep::Initialise(value, stream, buffers_.Flat(index, copy)));
    }
  }
  return absl::OkStatus();
}

Loss Session::ComputeGradients(int64_t step, std::span<const Tile> tiles) {
  gradients_.clear();
  return RunPass(Pass::kForwardAndBackward, step, tiles);
}

Loss Session::Evaluate(int64_t step, std::span<const Tile> tiles) {
  buffers_.ShareFirstTile();
  return RunPass(Pass::kForwardOnly, step, tiles);
}

double Session::GradientNorm() {
  std::vector<Share> shares;
  shares.reserve(gradients_.size());
  for (const auto& [index, gradient] : gradients_) shares.push_back(gradient.OwnRuns());
  return TotalNorm(mesh_, shares);
}

void Session::Step(double norm, double learning_rate) {
  optimizer_.Step(parameters_, std::exchange(gradients_, {}), norm, learning_rate);
}

Loss Session::RunPass(Pass pass, int64_t step, std::span<const Tile> tiles) {
  TORCH_CHECK(tiles.size() == own_tiles_.size(), "the rank has ", own_tiles_.size(), " tiles, not ",
              tiles.size());
  std::vector<double> terms(tiles.size());
  for (int round = 0; round < std::ssize(tiles); ++round)
    terms[round] = CountOf(pass, step, round, tiles[round]);
  Loss loss = {.count = SumOverTiles(terms)};
  if (loss.count == 0) return loss;

  // A graph with no count gives its tile's mean.
  const auto factor = [&](int round) {
    return graph().count ? 1 : static_cast<double>(tiles[round].rows);
  };
  const auto start_round = [&](int round) -> TileWork {
    if (round >= std::ssize(tiles) || tiles[round].rows == 0) return {};
    return {std::make_unique<TileRun>(graph(), flow_, ContextOf(pass, step, tiles[round]),
                                      ValuesOf(pass, round, tiles[round])),
            factor(round) / loss.count};
  };
  const auto is_trained = [&](int parameter) {
    return pass == Pass::kForwardAndBackward && graph().state[parameter].requires_grad &&
           step > options_.rules[parameter].frozen_steps;
  };
  const auto make_reducer = [&](int bucket) {
    const ReducerSetting setting = {mesh_, options_.deal, parameters_.buckets()[bucket].elements,
                                    parameters_.options(bucket)};
    return options_.is_ordered ? MakeOrderedReducer(setting) : MakeNativeReducer(setting);
  };
  PassResult result =
      Execute(schedules_.at(pass), {flow_, parameters_, start_round, is_trained, make_reducer});
  if (pass == Pass::kForwardAndBackward) gradients_ = std::move(result.gradients);

  std::ranges::fill(terms, 0);
  for (const auto& [round, value] : result.losses)
    terms[round] = factor(round) * value.item<double>();
  loss.sum = SumOverTiles(terms);
  return loss;
}

TileContext Session::ContextOf(Pass pass, int64_t step, const Tile& tile) const {
  return {mesh_.device(), pass == Pass::kForwardAndBackward, options_.seed, step, tile.first_row,
          tile.rows};
}

Values Session::ValuesOf(Pass pass, int round, const Tile& tile) const {
  Values values(graph().values);
  for (size_t i = 0; i < tile.inputs.size(); ++i) {
    if (tile.inputs[i].defined()) values[graph().inputs[i].value] = tile.inputs[i];
  }
  pass == Pass::kForwardOnly ? buffers_.BindShared(values)
                             : buffers_.Bind(own_tiles_[round], values);
  return values;
}

double Session::CountOf(Pass pass, int64_t step, int round, Tile tile) const {
  const std::optional<ValueId> count = graph().count;
  if (!count || tile.rows == 0) return static_cast<double>(tile.rows);
  // The nodes may write to an input, which the pass itself must find as they were.
  for (at::Tensor& input : tile.inputs) {
    if (input.defined()) input = input.clone();
  }
  Values values = ValuesOf(pass, round, tile);
  for (const int node : count_nodes_) RunNode(graph(), node, ContextOf(pass, step, tile), values);
  return values[*count].toTensor().item<double>();
}

double Session::SumOverTiles(std::span<const double> terms) {
  std::vector<int64_t> bits(options_.deal.tiles);
  for (size_t i = 0; i < terms.size(); ++i) bits[own_tiles_[i]] = std::bit_cast<int64_t>(terms[i]);
  mesh_.world().SumIntegers(bits);
  TreeSum<double> sum(options_.deal.tiles);
  for (int tile = 0; tile < options_.deal.tiles; ++tile)
    sum.Add(tile, std::bit_cast<double>(bits[tile]));
  return sum.Take()[0].sum;
}

}  // namespace lockstep
