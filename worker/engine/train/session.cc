#include "worker/engine/train/session.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cmath>
#include <ranges>

#include "common/status.h"
#include "worker/engine/comm/span.h"
#include "worker/engine/graph/attention.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/observe/tracer.h"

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

// Such nodes give the same on every device.
bool ReadOnlyIntegerInputs(const Graph& graph, const std::vector<int>& nodes) {
  std::set<ValueId> barred;
  for (const State& state : graph.state) barred.insert(state.value);
  for (const Input& input : graph.inputs) {
    if (c10::isFloatingType(input.dtype)) barred.insert(input.value);
  }
  return std::ranges::none_of(nodes, [&](int node) {
    return std::ranges::any_of(ValuesOf(graph.nodes[node]),
                               [&](ValueId id) { return barred.contains(id); });
  });
}

double SumOverTiles(const double* terms, int tiles) {
  TreeSum<double> sum(tiles);
  for (int tile = 0; tile < tiles; ++tile) sum.Add(tile, terms[tile]);
  return sum.Take()[0].sum;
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
      parameters_(data_mesh_, part_.graph,
                  BucketsOf(part_.graph, flow_, options.deal.ranks(), options.savers,
                            options.autocast.has_value()),
                  options.deal, stage_, options.autocast),
      buffers_(data_mesh_, part_.graph, options.deal),
      optimizer_(options.optimizer, RulesOf(part_, options.rules)),
      answered_(model.graph.state.size()),
      has_gradient_(model.graph.state.size()),
      updates_(model.graph.state.size()) {
  JoinGroups();
  if (options.autocast == at::kHalf) scaler_.emplace();
  if (options.recorder) replayer_.emplace(mesh_.world(), options.recorder);
  if (const std::optional<ValueId> count = model.graph.count)
    count_nodes_ = DataOnlySlice(model.graph, *count).value();
  counts_on_host_ = ReadOnlyIntegerInputs(model.graph, count_nodes_);
  has_documents_ = std::ranges::count(model.graph.nodes, "causal_mask", BaseName) > 0;
  Pace pace = {options.savers.prefetches, CouplesTiles(part_.graph)};
  if (options.is_ordered) FindRelays(data_mesh_, options.deal, pace);
  for (const Pass pass : {Pass::kForwardOnly, Pass::kForwardAndBackward})
    schedules_[pass] =
        Schedule(parameters_.buckets(), stage_, options.deal, data_mesh_.rank(), pass, pace);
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
  if (CouplesTiles(part_.graph)) data_tiles_ = {&data_mesh_.world("tiles"), options_.deal, {}};
  slices_ = {Slices{&mesh_.group(kTensorAxis), options_.slices[kTensorCut]},
             Slices{&mesh_.group(kSpatialAxis), options_.slices[kSpatialCut]}};
  const auto pair = [&](int first) -> Communicator& {
    return mesh_.group(mesh_.AxisOf(kPipelineAxis), {first, first + 1}, "stages");
  };
  if (!stage_.is_first()) links_.earlier.emplace(pair(stage_.index() - 1), mesh_.device());
  if (!stage_.is_last()) links_.later.emplace(pair(stage_.index()), mesh_.device());
  for (int bucket = 0; bucket < std::ssize(parameters_.buckets()); ++bucket) {
    if (parameters_.HoldsBucket(bucket)) MakeReducer(bucket);
  }
}

absl::Status Session::Initialise() {
  std::vector<Start> starts;
  for (const InitialValue& value : model_.initial) starts.push_back({{value}});
  return Load(starts, Scaler());
}

absl::Status Session::Load(const std::vector<Start>& starts, const Scaler& scaler) {
  if (scaler_) scaler_ = scaler;
  std::ranges::transform(starts, updates_.begin(), &Start::updates);
  for (int entry = 0; entry < std::ssize(part_.origins); ++entry) {
    const Part::Origin& origin = part_.origins[entry];
    const Start& start = starts[origin.index];
    const auto fill = [&](const InitialValue& value, const DistributedTensor& flat) {
      const RandomStream stream(options_.seed, /*step=*/0, /*site=*/origin.index);
      return lockstep::Initialise(value, stream, Striped(flat.Runs(), origin));
    };
    for (int copy = 0; copy < buffers_.Copies(entry); ++copy)
      RETURN_IF_ERROR(fill(start.copies[copy % start.copies.size()], buffers_.Flat(entry, copy)));
    if (!parameters_.Holds(entry)) continue;
    RETURN_IF_ERROR(fill(start.copies[0], parameters_.Flat(entry)));
    if (start.updates == 0) continue;
    const auto& memory = optimizer_.Remember(entry, parameters_.Flat(entry), start.updates);
    for (size_t slot = 0; slot < memory.tensors.size(); ++slot)
      RETURN_IF_ERROR(fill(start.optimizer_state.at(slot), memory.tensors[slot]));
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
  if (replayer_) replayer_->Drop();
}

void Session::set_sync(bool syncs) {
  CheckIdle("a switch of sync");
  syncs_ = syncs;
}

void Session::Forward(int64_t step, std::vector<Tile> tiles, Followers followers) {
  CheckIdle("a second forward");
  TORCH_CHECK(tiles.size() == own_tiles_.size(), "the rank has ", own_tiles_.size(), " tiles, not ",
              tiles.size());
  step_ = step;
  tiles_ = std::move(tiles);
  awaits_backward_ = is_training_;
  if (!is_training_) buffers_.ShareFirstTile();
  if (is_training_ && syncs_ && options_.broadcasts_buffers) buffers_.Broadcast();
  if (is_training_ && data_tiles_.group != nullptr) {
    data_tiles_.rows.assign(options_.deal.tiles, 0);
    for (size_t i = 0; i < tiles_.size(); ++i) data_tiles_.rows[own_tiles_[i]] = tiles_[i].rows;
    data_tiles_.group->SumIntegers(data_tiles_.rows);
  }

  documents_.clear();
  std::vector<double> counts;
  for (int round = 0; round < std::ssize(tiles_); ++round) {
    documents_.push_back(DocumentsOf(tiles_[round]));
    const double count = counts.emplace_back(CountOf(round));
    if (followers.tracer != nullptr)
      followers.tracer->SetTargets(tiles_[round].first_row, graph().count ? count : 1);
  }
  count_ = SumOverTiles(ShareCounts(counts).data(), options_.deal.tiles);
  if (count_ == 0) return;

  const auto start_wave = [this, followers](int round, int rounds) {
    return StartWave(round, rounds, {round == 0 ? followers.tracker : nullptr, followers.tracer});
  };
  const auto weight_of = [this](int round) {
    return FactorOf(round) / count_ * (scaler_ ? scaler_->scale() : 1);
  };
  const auto is_trained = [this](int entry) {
    return is_training_ && part_.graph.state[entry].requires_grad &&
           step_ > options_.rules[part_.origins[entry].index].frozen_steps;
  };
  executor_.emplace(schedules_.at(is_training_ ? Pass::kForwardAndBackward : Pass::kForwardOnly),
                    PassSetting{part_.graph, flow_, stage_, links_, parameters_, unsent_, syncs_,
                                followers.tracker, start_wave, weight_of, is_trained,
                                std::bind_front(&Session::MakeReducer, this)});
  is_followed_ = followers.tracker != nullptr || followers.tracer != nullptr;
  if (!is_training_) return FinishPass();
  // A recording holds the forwards and the backwards together.
  if (!replayer_) executor_->RunForwards();
}

void Session::Backward() {
  TORCH_CHECK(std::exchange(awaits_backward_, false),
              "a backward needs a training forward before it");
  if (executor_) FinishPass();
}

std::unique_ptr<Wave> Session::StartWave(int round, int rounds, Followers followers) const {
  std::vector<TileValues> tiles;
  for (int i = round; i < round + rounds && i < std::ssize(tiles_) && tiles_[i].rows > 0; ++i)
    tiles.push_back({ContextOf(i), ValuesOf(i, tiles_[i])});
  if (tiles.empty()) return nullptr;
  return std::make_unique<Wave>(
      Wave::Setting{part_.graph, flow_, options_.savers.recomputes, followers}, std::move(tiles));
}

// A graph with no count gives its tile's mean.
double Session::FactorOf(int round) const {
  return graph().count ? 1 : static_cast<double>(tiles_[round].rows);
}

void Session::FinishPass() {
  const PassResult result = replayer_ && is_training_ ? ReplayOrRun() : executor_->Finish();
  executor_.reset();
  if (is_training_ && syncs_) TakeGradients(result);
  loss_terms_ = ShareLosses(result.losses);
  tiles_.clear();
}

PassResult Session::ReplayOrRun() {
  std::vector<double> key = {count_, scaler_ ? scaler_->scale() : 1};
  for (const ParameterRule& rule : options_.rules) key.push_back(step_ > rule.frozen_steps ? 1 : 0);
  key.insert(key.end(), documents_.begin(), documents_.end());
  std::vector<at::Tensor> inputs;
  for (const Tile& tile : tiles_) {
    std::ranges::copy_if(tile.inputs, std::back_inserter(inputs), &at::Tensor::defined);
  }
  for (const at::Tensor& input : inputs)
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
  const bool stands_alone =
      syncs_ && !is_followed_ && gradients_.empty() &&
      std::ranges::all_of(unsent_, [](const auto& entry) { return entry.second.empty(); });
  return replayer_->Run(stands_alone ? Replayer::Key(key) : std::nullopt, inputs,
                        [this] { return executor_->Finish(); });
}

Loss Session::loss() const {
  if (count_ == 0) return {};
  return {
      SumOverTiles(Communicator::ToHost(loss_terms_).const_data_ptr<double>(), options_.deal.tiles),
      count_};
}

std::pair<Loss, double> Session::LossAnd(const at::Tensor& norm) const {
  if (count_ == 0) return {{}, norm.item<double>()};
  const at::Tensor both = Communicator::ToHost(at::cat({norm.view(1), loss_terms_}));
  const double* numbers = both.const_data_ptr<double>();
  return {{SumOverTiles(numbers + 1, options_.deal.tiles), count_}, numbers[0]};
}

at::Tensor Session::GradientNorm() const {
  std::vector<Share> shares;
  for (auto& [index, share] : SharesOfGradients()) shares.push_back(std::move(share));
  return TotalNorm(mesh_, shares);
}

int64_t Session::FingerprintOfLocalGradients() const {
  const at::Tensor hash = at::zeros({}, at::TensorOptions(at::kLong).device(mesh_.device()));
  for (const auto& [entry, gradient] : gradients_) AddFingerprint(gradient.local(), 0, hash);
  return hash.item<int64_t>();
}

void Session::ZeroGradients() {
  CheckIdle("a call to drop the gradients");
  gradients_.clear();
  unsent_.clear();
  std::ranges::fill(has_gradient_, 0);
}

void Session::Step(const at::Tensor& norm, double learning_rate) {
  CheckIdle("a step");
  const Span span(kCompute, "optimizer");
  const bool updates = !scaler_ || std::isfinite(norm.item<double>());
  if (scaler_) scaler_->Update(updates);
  if (updates) {
    optimizer_.Clip(gradients_, norm);
    if (options_.optimizer.has_larc()) AdaptGradients(learning_rate);
    optimizer_.Step(parameters_, gradients_, learning_rate);
    for (size_t index = 0; index < updates_.size(); ++index)
      updates_[index] += has_gradient_[index] > 0 ? 1 : 0;
    NormaliseRows();
  }
  ZeroGradients();
}

void Session::AdaptGradients(double learning_rate) {
  // Each tensor, and then its gradient.
  std::vector<Share> shares(2 * has_gradient_.size());
  for (auto& [index, share] : SharesOfGradients()) {
    shares[2 * index] = ShareOfState(index);
    shares[2 * index + 1] = std::move(share);
  }
  const std::vector<double> norms = Norms(mesh_, shares);
  for (const auto& [entry, gradient] : gradients_) {
    const int index = part_.origins[entry].index;
    optimizer_.Adapt(entry, parameters_.Flat(entry).local(), gradient.local(), norms[2 * index],
                     norms[2 * index + 1], learning_rate);
  }
}

void Session::NormaliseRows() {
  for (int entry = 0; entry < std::ssize(part_.origins); ++entry) {
    const State& state = part_.graph.state[entry];
    if (!state.has_unit_rows || !parameters_.Holds(entry)) continue;
    const DistributedTensor flat = parameters_.Flat(entry);
    const at::Tensor rows = flat.Whole().view(state.shape);
    const at::Tensor scaled = rows.div(rows.norm(2, {1}, /*keepdim=*/true).clamp_min(1e-12));
    flat.local().copy_(scaled.view(-1).narrow(0, flat.offsets()[0], flat.local().numel()));
  }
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
  std::vector<int64_t> reached(has_gradient_.size());
  for (const int entry : result.reached) reached[part_.origins[entry].index] = 1;
  // Only a pipeline's ranks see different parameters.
  mesh_.group(kPipelineAxis).SumIntegers(reached);
  for (size_t index = 0; index < reached.size(); ++index) has_gradient_[index] += reached[index];
  for (const auto& [bucket, shard] : result.gradients) {
    if (scaler_) shard.mul_(1 / scaler_->scale());
    for (const Bucket::Member& member : parameters_.buckets()[bucket].members) {
      if (reached[part_.origins[member.parameter].index] == 0) continue;
      const DistributedTensor gradient = parameters_.Flat(member.parameter, shard);
      const auto [sum, is_first] = gradients_.emplace(member.parameter, gradient);
      if (!is_first) sum->second.local().add_(gradient.local());
    }
  }
}

TileContext Session::ContextOf(int round) const {
  const Tile& tile = tiles_[round];
  return {mesh_.device(),    is_training_,     options_.seed, step_,
          tile.first_row,    tile.rows,        slices_,       &data_tiles_,
          options_.autocast, documents_[round]};
}

int64_t Session::DocumentsOf(const Tile& tile) const {
  if (!has_documents_ || tile.rows == 0) return 0;
  const auto input = [&](std::string_view name) {
    const std::vector<at::Tensor>& inputs = tile.on_host.empty() ? tile.inputs : tile.on_host;
    const size_t index =
        std::ranges::find(graph().inputs, name, &Input::name) - graph().inputs.begin();
    return index < inputs.size() && inputs[index].defined() ? inputs[index].cpu() : at::Tensor();
  };
  return CountDocuments(input("attention_mask"), input("position_ids"), input("labels"));
}

Values Session::ValuesOf(int round, const Tile& tile) const {
  Values values(part_.graph.values);
  for (size_t i = 0; i < tile.inputs.size(); ++i) {
    if (tile.inputs[i].defined()) values[graph().inputs[i].value] = tile.inputs[i];
  }
  is_training_ ? buffers_.Bind(own_tiles_[round], values) : buffers_.BindShared(values);
  return values;
}

double Session::CountOf(int round) const {
  Tile tile = tiles_[round];
  const std::optional<ValueId> count = graph().count;
  if (!count || tile.rows == 0) return static_cast<double>(tile.rows);
  const Span span(kData, "count the targets");
  TileContext context = ContextOf(round);
  if (counts_on_host_ && !tile.on_host.empty()) {
    tile.inputs = tile.on_host;
    context.device = at::kCPU;
  }
  // The nodes may write to an input, which the pass itself must find as it was.
  for (at::Tensor& input : tile.inputs) {
    if (input.defined()) input = input.clone();
  }
  Values values = ValuesOf(round, tile);
  for (const int node : count_nodes_) RunNode(graph(), node, context, values);
  return values[*count].toTensor().item<double>();
}

std::vector<double> Session::ShareCounts(const std::vector<double>& counts) {
  std::vector<int64_t> bits(options_.deal.tiles);
  for (size_t round = 0; round < counts.size() && answers_for_tiles(); ++round)
    bits[own_tiles_[round]] = std::bit_cast<int64_t>(counts[round]);
  mesh_.world().SumIntegers(bits);
  std::vector<double> all(bits.size());
  std::ranges::transform(bits, all.begin(), std::bit_cast<double, int64_t>);
  return all;
}

at::Tensor Session::ShareLosses(const std::map<int, at::Tensor>& losses) {
  at::Tensor all =
      at::zeros({options_.deal.tiles}, at::TensorOptions(at::kDouble).device(mesh_.device()));
  for (const auto& [round, loss] : losses) {
    if (answers_for_tiles()) all[own_tiles_[round]].copy_(loss.reshape({})).mul_(FactorOf(round));
  }
  mesh_.world().AllReduce(all.view(at::kLong)).Wait();
  return all;
}

}  // namespace lockstep
