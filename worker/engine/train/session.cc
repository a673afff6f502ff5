#include "worker/engine/train/session.h"

#include <bit>
#include <ranges>

#include "common/status.h"
#include "worker/engine/train/axes.h"

namespace lockstep {
namespace {

std::vector<ParameterRule> RulesOf(const Part& part, const std::vector<ParameterRule>& rules) {
  std::vector<ParameterRule> own;
  for (const Part::Origin& origin : part.origins) own.push_back(rules[origin.index]);
  return own;
}

Share Striped(Share runs, const Part::Origin& origin) {
  for (Run& run : runs) run.stripe = origin.stripe;
  return runs;
}

// The unit that first reads each value, or 0.
std::vector<int> FirstReaders(const Graph& graph) {
  std::vector<int> readers(graph.values);
  for (int unit = static_cast<int>(graph.units.size()); unit-- > 0;) {
    for (int node = graph.units[unit].begin; node < graph.units[unit].end; ++node) {
      for (const ValueId value : ValuesOf(graph.nodes[node])) readers[value] = unit;
    }
  }
  return readers;
}

}  // namespace

Session::Session(const Mesh& mesh, const Model& model, Part part, const Options& options)
    : mesh_(mesh),
      data_mesh_(mesh.SubMesh({kReplicateAxis, kShardAxis})),
      model_(model),
      part_(std::move(part)),
      options_(options),
      flow_(part_.graph),
      stage_(options.stages, mesh.coordinate(kPipelineAxis)),
      own_tiles_(options.deal.TilesOf(data_mesh_.rank())),
      parameters_(data_mesh_, part_.graph, flow_, options.deal, stage_),
      buffers_(data_mesh_, part_.graph, options.deal),
      optimizer_(options.optimizer, RulesOf(part_, options.rules)),
      answered_(model.graph.state.size()),
      has_gradient_(model.graph.state.size()),
      updates_(model.graph.state.size()) {
  JoinGroups();
  if (const std::optional<ValueId> count = model.graph.count)
    count_nodes_ = DataOnlySlice(model.graph, *count).value();
  for (const Pass pass : {Pass::kForwardOnly, Pass::kForwardAndBackward}) {
    schedules_[pass] =
        Schedule(parameters_.buckets(), stage_, options.deal, data_mesh_.rank(), pass);
  }
  const std::vector<int> readers = FirstReaders(part_.graph);
  for (int entry = 0; entry < std::ssize(part_.origins); ++entry) {
    const Part::Origin& origin = part_.origins[entry];
    if (stage_.Has(readers[part_.graph.state[entry].value]) && mesh.coordinate(kSpatialAxis) == 0 &&
        (origin.stripe || mesh.coordinate(kTensorAxis) == 0)) {
      answered_[origin.index].push_back(entry);
    }
  }
}

// In one order on all ranks, so that no step has to wait for a group to form.
void Session::JoinGroups() {
  for (const char* axis : {kShardAxis, kReplicateAxis, kPipelineAxis}) mesh_.group(axis);
  data_mesh_.world();
  slices_ = {Slices{&mesh_.group(kTensorAxis), options_.slices[kTensorCut]},
             Slices{&mesh_.group(kSpatialAxis), options_.slices[kSpatialCut]}};
  const auto link = [&](int first, const char* direction) {
    return Link(mesh_.group(mesh_.AxisOf(kPipelineAxis), {first, first + 1}, direction),
                mesh_.device());
  };
  if (!stage_.is_first()) {
    links_.values_in.emplace(link(stage_.index() - 1, "values"));
    links_.gradients_out.emplace(link(stage_.index() - 1, "gradients"));
  }
  if (!stage_.is_last()) {
    links_.values_out.emplace(link(stage_.index(), "values"));
    links_.gradients_in.emplace(link(stage_.index(), "gradients"));
  }
  for (int bucket = 0; bucket < std::ssize(parameters_.buckets()); ++bucket) {
    if (parameters_.HoldsBucket(bucket)) MakeReducer(bucket);
  }
}

absl::Status Session::Initialise() {
  for (int entry = 0; entry < std::ssize(part_.origins); ++entry) {
    const Part::Origin& origin = part_.origins[entry];
    const RandomStream stream(options_.seed, /*step=*/0, /*site=*/origin.index);
    const InitialValue& value = model_.initial[origin.index];
    if (parameters_.Holds(entry)) {
      RETURN_IF_ERROR(
          lockstep::Initialise(value, stream, Striped(parameters_.Flat(entry).Runs(), origin)));
    }
    for (int copy = 0; copy < buffers_.Copies(entry); ++copy) {
      RETURN_IF_ERROR(lockstep::Initialise(value, stream, buffers_.Flat(entry, copy).Runs()));
    }
  }
  return absl::OkStatus();
}

Loss Session::ComputeGradients(int64_t step, std::span<const Tile> tiles) {
  gradients_.clear();
  std::ranges::fill(has_gradient_, 0);
  return RunPass(Pass::kForwardAndBackward, step, tiles);
}

Loss Session::Evaluate(int64_t step, std::span<const Tile> tiles) {
  buffers_.ShareFirstTile();
  return RunPass(Pass::kForwardOnly, step, tiles);
}

double Session::GradientNorm() const {
  std::vector<Share> shares;
  for (auto& [index, share] : SharesOfGradients()) shares.push_back(std::move(share));
  return TotalNorm(mesh_, shares);
}

void Session::Step(double norm, double learning_rate) {
  optimizer_.Step(parameters_, std::exchange(gradients_, {}), norm, learning_rate);
  for (size_t index = 0; index < updates_.size(); ++index)
    updates_[index] += std::exchange(has_gradient_[index], 0) > 0 ? 1 : 0;
}

bool Session::answers_for_tiles() const {
  return stage_.is_last() && mesh_.coordinate(kTensorAxis) == 0 &&
         mesh_.coordinate(kSpatialAxis) == 0;
}

Share Session::ShareOf(int index, const std::function<DistributedTensor(int)>& flat) const {
  Share share;
  for (const int entry : answered_[index]) {
    std::ranges::copy(Striped(flat(entry).OwnRuns(), part_.origins[entry]),
                      std::back_inserter(share));
  }
  return share;
}

Share Session::ShareOfState(int index, int copy) const {
  return ShareOf(index, [&](int entry) {
    return parameters_.Holds(entry) ? parameters_.Flat(entry) : buffers_.Flat(entry, copy);
  });
}

Share Session::ShareOfOptimizerState(int index, size_t slot) const {
  return ShareOf(index, [&](int entry) { return optimizer_.memory().at(entry).tensors.at(slot); });
}

std::map<int, Share> Session::SharesOfGradients() const {
  std::map<int, Share> shares;
  for (int index = 0; index < std::ssize(has_gradient_); ++index) {
    if (has_gradient_[index] > 0)
      shares[index] = ShareOf(index, [&](int entry) { return gradients_.at(entry); });
  }
  return shares;
}

Loss Session::RunPass(Pass pass, int64_t step, std::span<const Tile> tiles) {
  TORCH_CHECK(tiles.size() == own_tiles_.size(), "the rank has ", own_tiles_.size(), " tiles, not ",
              tiles.size());
  std::vector<double> terms(tiles.size());
  for (int round = 0; round < std::ssize(tiles); ++round) {
    terms[round] = CountOf(pass, step, round, tiles[round]);
  }
  Loss loss = {.count = SumOverTiles(terms)};
  if (loss.count == 0) return loss;

  // A graph with no count gives its tile's mean.
  const auto factor = [&](int round) {
    return graph().count ? 1 : static_cast<double>(tiles[round].rows);
  };
  const auto start_round = [&](int round) -> TileWork {
    if (round >= std::ssize(tiles) || tiles[round].rows == 0) return {};
    return {std::make_unique<TileRun>(part_.graph, flow_, ContextOf(pass, step, tiles[round]),
                                      ValuesOf(pass, round, tiles[round])),
            factor(round) / loss.count};
  };
  const auto is_trained = [&](int entry) {
    return pass == Pass::kForwardAndBackward && part_.graph.state[entry].requires_grad &&
           step > options_.rules[part_.origins[entry].index].frozen_steps;
  };
  const PassResult result =
      Execute(schedules_.at(pass), {flow_, stage_, links_, parameters_, start_round, is_trained,
                                    std::bind_front(&Session::MakeReducer, this)});
  if (pass == Pass::kForwardAndBackward) TakeGradients(result);

  std::ranges::fill(terms, 0);
  for (const auto& [round, value] : result.losses)
    terms[round] = factor(round) * value.item<double>();
  loss.sum = SumOverTiles(terms);
  return loss;
}

std::unique_ptr<Reducer> Session::MakeReducer(int bucket) const {
  const Bucket& layout = parameters_.buckets()[bucket];
  const std::vector<int> holders = stage_.HoldersOf(layout);
  ReducerSetting setting = {data_mesh_,
                            options_.deal,
                            layout.elements,
                            parameters_.options(bucket),
                            mesh_.group(mesh_.AxisOf(kPipelineAxis), holders, "tied"),
                            {}};
  for (const int unit : layout.units | std::views::reverse) {
    setting.users.push_back(
        static_cast<int>(std::ranges::find(holders, stage_.StageOf(unit)) - holders.begin()));
  }
  return options_.is_ordered ? MakeOrderedReducer(setting) : MakeNativeReducer(setting);
}

void Session::TakeGradients(const PassResult& result) {
  for (const int entry : result.reached) has_gradient_[part_.origins[entry].index] = 1;
  // Only a pipeline's ranks see different parameters.
  mesh_.group(kPipelineAxis).SumIntegers(has_gradient_);
  for (const auto& [bucket, shard] : result.gradients) {
    for (const Bucket::Member& member : parameters_.buckets()[bucket].members) {
      if (has_gradient_[part_.origins[member.parameter].index] == 0) continue;
      gradients_.emplace(member.parameter, parameters_.Flat(member.parameter, shard));
    }
  }
}

TileContext Session::ContextOf(Pass pass, int64_t step, const Tile& tile) const {
  return {mesh_.device(), pass == Pass::kForwardAndBackward,
          options_.seed,  step,
          tile.first_row, tile.rows,
          slices_};
}

Values Session::ValuesOf(Pass pass, int round, const Tile& tile) const {
  Values values(part_.graph.values);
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
  for (size_t i = 0; i < terms.size() && answers_for_tiles(); ++i)
    bits[own_tiles_[i]] = std::bit_cast<int64_t>(terms[i]);
  mesh_.world().SumIntegers(bits);
  TreeSum<double> sum(options_.deal.tiles);
  for (int tile = 0; tile < options_.deal.tiles; ++tile) {
    sum.Add(tile, std::bit_cast<double>(bits[tile]));
  }
  return sum.Take()[0].sum;
}

}  // namespace lockstep
