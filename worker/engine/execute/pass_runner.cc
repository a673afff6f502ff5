#include "worker/engine/execute/pass_runner.h"

#include <algorithm>
#include <array>

#include "worker/engine/comm/timed_scope.h"
#include "worker/engine/execute/stand_in.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/observe/tracer.h"
#include "worker/engine/ops/attention.h"

namespace lockstep {
namespace {

// Returns the micro-batch's input of this name in the host's memory, or an undefined tensor.
at::Tensor InputOnHost(const Tile& tile, const Graph& graph, std::string_view name) {
  const std::vector<at::Tensor>& inputs = tile.on_host.empty() ? tile.inputs : tile.on_host;
  const size_t index = std::ranges::find(graph.inputs, name, &Input::name) - graph.inputs.begin();
  return index < inputs.size() && inputs[index].defined() ? inputs[index].cpu() : at::Tensor();
}

int64_t DocumentsIn(const Tile& tile, const Graph& graph) {
  const auto input = [&](std::string_view name) { return InputOnHost(tile, graph, name); };
  at::Tensor labels = input("labels");
  // A classifier's labels belong to no token.
  if (const at::Tensor ids = input("input_ids"); !labels.is_same_size(ids))
    labels = ids.new_full(ids.sizes(), kIgnoredLabel);
  return CountDocuments(input("attention_mask"), input("position_ids"), labels);
}

int64_t NextTokensIn(const Tile& tile, const Graph& graph) {
  return InputOnHost(tile, graph, "labels").slice(1, 1).ne(kIgnoredLabel).sum().item<int64_t>();
}

bool ReadsNextTokens(const Node& node) {
  return std::ranges::count(node.arguments, Argument::kNextTokens, &Argument::kind) > 0;
}

}  // namespace

bool CountsLoadsFirst(const Graph& graph, const Deal& deal) {
  return deal.tiles > deal.ranks() && FindNode(graph, OperatorTraits::Kind::kBatchLoads) != nullptr;
}

PassRunner::PassRunner(ModelState& state, Gradients& gradients, Options options)
    : layout_(state.layout()),
      state_(state),
      gradients_(gradients),
      options_(std::move(options)),
      has_documents_(ReadsDocuments(layout_.whole)),
      counts_next_tokens_(std::ranges::any_of(layout_.whole.nodes, ReadsNextTokens)),
      needs_batch_rows_(NeedsBatchRows(layout_.whole) || CouplesTiles(layout_.part.graph) ||
                        layout_.deal.expert > 1),
      loads_node_(FindNode(layout_.part.graph, OperatorTraits::Kind::kBatchLoads)),
      loss_(layout_) {
  for (const ValueId total : layout_.whole.totals)
    total_nodes_.push_back(DataOnlySlice(layout_.whole, total).value());
  JoinGroups();
  if (options_.capture) cuda_graphs_.emplace(layout_.mesh.world(), options_.capture);
  ScheduleOptions schedule_options = {options_.prefetches};
  if (options_.is_ordered) FindTwoHopSums(layout_, schedule_options);
  for (const Pass pass : {Pass::kForwardOnly, Pass::kForwardAndBackward}) {
    schedule_options.couples_tiles = pass == Pass::kForwardOnly ? GathersRows(layout_.part.graph)
                                                                : CouplesTiles(layout_.part.graph);
    schedules_[pass] = Schedule(state.parameters().buckets(), layout_.stage, layout_.deal,
                                layout_.data_mesh.rank(), pass, schedule_options);
  }
  if (layout_.deal.expert > 1)
    stand_in_ = MakeStandIn(layout_.whole, layout_.slices[kSpatialCut], layout_.mesh.device());
  if (loads_node_ == nullptr) return;
  counting_schedule_ = Schedule(state.parameters().buckets(), layout_.stage, layout_.deal,
                                layout_.data_mesh.rank(), Pass::kForwardOnly, schedule_options);
  loads_need_.resize(layout_.part.graph.nodes.size());
  for (const int node : Slice(layout_.part.graph, loads_node_->results)) loads_need_[node] = true;
}

// All ranks form their groups now and in one order, so that no step has to wait for one to form.
void PassRunner::JoinGroups() {
  const Mesh& mesh = layout_.mesh;
  for (const char* axis : {kShardAxis, kReplicateAxis, kPipelineAxis}) mesh.group(axis);
  layout_.data_mesh.world();
  if (layout_.deal.expert > 1)
    expert_group_ =
        &layout_.expert_mesh.group(layout_.expert_mesh.AxisOf(kExpertAxis), {}, "tokens");
  if (CouplesTiles(layout_.part.graph))
    data_tiles_ = {&layout_.data_mesh.world("tiles"), layout_.deal, {}};
  slices_ = {layout_.SlicesAlong(kTensorCut), layout_.SlicesAlong(kSpatialCut)};
  const auto pair = [&](int first) -> Communicator& {
    return mesh.group(mesh.AxisOf(kPipelineAxis), {first, first + 1}, "stages");
  };
  const Stage& stage = layout_.stage;
  if (!stage.is_first()) links_.earlier.emplace(pair(stage.index() - 1), mesh.device());
  if (!stage.is_last()) links_.later.emplace(pair(stage.index()), mesh.device());
  for (int bucket = 0; bucket < std::ssize(state_.parameters().buckets()); ++bucket) {
    if (state_.parameters().HoldsBucket(bucket)) MakeReducer(state_, bucket, options_.is_ordered);
  }
}

void PassRunner::Start(const Request& request, std::vector<Tile> tiles) {
  request_ = request;
  tiles_ = std::move(tiles);
  const bool is_training = request.is_training;
  if (!is_training) state_.buffers().ShareFirstTile();
  if (is_training && request.syncs && options_.broadcasts_buffers) state_.buffers().Broadcast();
  documents_.clear();
  next_tokens_.clear();
  tally_.reset();
  routing_.layers.clear();
  for (const ExpertLayer& layer : layout_.whole.expert_layers)
    routing_.layers.push_back({.loads = std::vector<int64_t>(layer.experts)});
  for (const Tile& tile : tiles_) {
    documents_.push_back(has_documents_ && tile.rows > 0 ? DocumentsIn(tile, layout_.whole) : 0);
    next_tokens_.push_back(counts_next_tokens_ && tile.rows > 0 ? NextTokensIn(tile, layout_.whole)
                                                                : -1);
  }
  if (needs_batch_rows_) ExchangeRows();
  SumTotals();
  CountTargets();
  if (!loss_.has_targets()) return;

  if (loads_node_ != nullptr) CountLoads();
  executor_.emplace(schedules_.at(is_training ? Pass::kForwardAndBackward : Pass::kForwardOnly),
                    SettingOf(/*reaches_loss=*/true));
  // A CUDA graph holds the forwards and the backwards together, so then Finish runs both.
  if (is_training && !cuda_graphs_) executor_->RunForwards();
}

void PassRunner::Finish() {
  if (!executor_) return;
  const PassResult result =
      cuda_graphs_ && request_.is_training ? RunAsCudaGraph() : executor_->Finish();
  executor_.reset();
  if (request_.is_training && request_.syncs)
    gradients_.Add(result.gradients, result.reached, request_.loss_scale);
  loss_.End(result.losses);
  tally_ = result.tally;
  tiles_.clear();
}

Loss PassRunner::SumTallies() const {
  std::array<int64_t, 2> sums = {};
  if (tally_.defined() && layout_.owns_tiles())
    std::copy_n(Communicator::ToHost(tally_).const_data_ptr<int64_t>(), 2, sums.begin());
  layout_.mesh.world().SumIntegers(sums);
  return {static_cast<double>(sums[0]), static_cast<double>(sums[1])};
}

RoutingLog PassRunner::SumRouting() const {
  RoutingLog sum = routing_;
  sum.SumOver(layout_.mesh.world());
  return sum;
}

void PassRunner::DropCudaGraph() {
  if (cuda_graphs_) cuda_graphs_->Drop();
}

void PassRunner::ExchangeRows() {
  std::vector<int64_t>& rows = data_tiles_.rows;
  rows.assign(layout_.deal.tiles, 0);
  for (size_t round = 0; round < tiles_.size() && layout_.owns_tiles(); ++round)
    rows[layout_.own_tiles[round]] = tiles_[round].rows;
  layout_.mesh.world().SumIntegers(rows);
  batch_rows_ = c10::sum_integers(rows);
  TORCH_CHECK(std::ranges::count(rows, 0) == 0 || std::ranges::max(rows) == batch_rows_ ||
                  !GathersRows(layout_.whole),
              "the loss needs the whole batch, so give rows to every micro-batch or to only one");
}

void PassRunner::SumTotals() {
  const Graph& graph = layout_.whole;
  totals_.assign(graph.totals.size(), {});
  for (size_t total = 0; total < totals_.size(); ++total) {
    const TimedScope timed(kData, "add up a total");
    std::vector<at::Tensor> parts(tiles_.size());
    for (int round = 0; round < std::ssize(tiles_); ++round) {
      if (tiles_[round].rows == 0) continue;
      parts[round] =
          ComputeFromInputs(graph, total_nodes_[total], graph.totals[total], tiles_[round],
                            ContextOf(round), std::bind_front(&PassRunner::Bind, this, round));
    }
    const at::Tensor sum = SumOverBatch(layout_, data_tiles_.rows, parts);
    if (stand_in_ && std::ranges::none_of(parts, &at::Tensor::defined)) {
      parts = {ComputeFromInputs(graph, total_nodes_[total], graph.totals[total], *stand_in_,
                                 ContextOf(kStandIn),
                                 std::bind_front(&PassRunner::Bind, this, kStandIn))};
    }
    const auto part = std::ranges::find_if(parts, &at::Tensor::defined);
    if (part != parts.end()) totals_[total] = sum.view(part->sizes()).to(part->scalar_type());
  }
}

void PassRunner::CountTargets() {
  std::vector<double> counts;
  for (int round = 0; round < std::ssize(tiles_); ++round) {
    const Tile& tile = tiles_[round];
    counts.push_back(loss_.CountTargets(tile, ContextOf(round),
                                        std::bind_front(&PassRunner::Bind, this, round)));
    if (Tracer* tracer = request_.followers.tracer)
      tracer->SetTargets(tile.first_row, layout_.whole.count ? counts.back() : 1);
  }
  if (loads_node_ == nullptr || layout_.whole.count) {
    loss_.Begin(tiles_, counts);
    targets_ = loss_.count();
    return;
  }
  std::array<int64_t, 1> tokens = {};
  for (const Tile& tile : tiles_) {
    if (tile.rows > 0 && layout_.owns_tiles()) tokens[0] += NextTokensIn(tile, layout_.whole);
  }
  layout_.mesh.world().SumIntegers(tokens);
  targets_ = static_cast<double>(tokens[0]);
  // The balancing loss alone is no reason for an update.
  if (tokens[0] == 0) std::ranges::fill(counts, 0);
  loss_.Begin(tiles_, counts);
}

void PassRunner::CountLoads() {
  // In eval mode a micro-batch may be empty, and its rank would not reach the operator.
  const bool counts_first =
      request_.is_training ? CountsLoadsFirst(layout_.whole, layout_.deal) : layout_.deal.tiles > 1;
  batch_loads_.emplace(layout_.data_mesh.world(),
                       ArgumentNamed(*loads_node_, "experts").constant.toInt(), counts_first);
  if (!counts_first) return;
  Executor(counting_schedule_, SettingOf(/*reaches_loss=*/false)).Finish();
  batch_loads_->EndCounting();
}

PassSetting PassRunner::SettingOf(bool reaches_loss) {
  PassSetting setting = {
      .layout = layout_,
      .links = links_,
      .parameters = state_.parameters(),
      .unreduced = gradients_.unreduced(),
      .syncs = request_.syncs,
      .start_group = std::bind_front(&PassRunner::StartTileGroup, this, reaches_loss),
      .weight_of = nullptr,
      .is_trained = std::bind_front(&PassRunner::IsTrained, this),
      .make_reducer = [this](int bucket) {
        return MakeReducer(state_, bucket, options_.is_ordered);
      }};
  if (!reaches_loss) return setting;
  setting.tracker = request_.followers.tracker;
  setting.weight_of = [this](int round) { return loss_.WeightOf(round) * request_.loss_scale; };
  return setting;
}

bool PassRunner::IsTrained(int entry) const {
  return request_.is_training && layout_.part.graph.state[entry].requires_grad &&
         request_.step > options_.frozen_steps[layout_.IndexOf(entry)];
}

std::unique_ptr<TileGroup> PassRunner::StartTileGroup(bool reaches_loss, int round, int rounds) {
  TileGroup::Setting setting = {layout_.part.graph, layout_.flow, options_.recomputes,
                                reaches_loss ? request_.followers : Followers(),
                                reaches_loss ? nullptr : &loads_need_};
  if (round > 0) setting.followers.tracker = nullptr;
  std::vector<TileValues> tiles;
  for (int i = round; i < round + rounds && i < std::ssize(tiles_) && tiles_[i].rows > 0; ++i) {
    TileValues& tile = tiles.emplace_back(TileValues{ContextOf(i), Bind(i, tiles_[i])});
    tile.context.experts = PeersIn(i);
    if (layout_.leads_slices()) tile.context.routing = &routing_;
    if (batch_loads_) tile.context.batch_loads = &*batch_loads_;
  }
  const TileRange served = stand_in_ ? layout_.TilesServedIn(round) : TileRange();
  if (tiles.empty() && c10::sum_integers(data_tiles_.rows.begin() + served.begin,
                                         data_tiles_.rows.begin() + served.end) > 0) {
    tiles.push_back({ContextOf(kStandIn), Bind(kStandIn, *stand_in_)});
    (tiles[0].context.experts = PeersIn(round)).is_stand_in = true;
    setting.followers = {};
  }
  if (tiles.empty()) return nullptr;
  // Only a micro-batch's real forward may leave anything in its buffers.
  for (TileValues& tile : tiles) {
    if (reaches_loss && !tile.context.experts.is_stand_in) break;
    for (const State& state : layout_.part.graph.state) {
      if (state.role == State::kWritten)
        tile.values[state.value] = tile.values[state.value].toTensor().clone();
    }
  }
  return std::make_unique<TileGroup>(setting, std::move(tiles));
}

ExpertPeers PassRunner::PeersIn(int round) const {
  if (expert_group_ == nullptr) return {};
  const TileRange served = layout_.TilesServedIn(round);
  ExpertPeers peers = {expert_group_, layout_.deal.tiles, SubtreesOf(served, layout_.deal.tiles)};
  if (layout_.slices[kSpatialCut] == 1) return peers;
  // A micro-batch's gradient must be summed over its slabs before it meets another's.
  peers.sums.clear();
  for (int tile = served.begin; tile < served.end; ++tile) peers.sums.push_back({tile, tile + 1});
  return peers;
}

PassResult PassRunner::RunAsCudaGraph() {
  std::vector<double> key = {loss_.count(), request_.loss_scale};
  for (const int64_t frozen : options_.frozen_steps) key.push_back(request_.step > frozen ? 1 : 0);
  key.insert(key.end(), documents_.begin(), documents_.end());
  key.insert(key.end(), next_tokens_.begin(), next_tokens_.end());
  std::vector<at::Tensor> inputs = totals_;
  for (const Tile& tile : tiles_)
    std::ranges::copy_if(tile.inputs, std::back_inserter(inputs), &at::Tensor::defined);
  for (const at::Tensor& input : inputs)
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
  const bool can_capture = request_.syncs && request_.followers.tracker == nullptr &&
                           request_.followers.tracer == nullptr && gradients_.empty();
  return cuda_graphs_->Run(can_capture ? CudaGraphRunner::Key(key) : std::nullopt, inputs,
                           [this] { return executor_->Finish(); });
}

TileContext PassRunner::ContextOf(int round) const {
  const bool is_stand_in = round == kStandIn;
  const Tile& tile = is_stand_in ? *stand_in_ : tiles_[round];
  PerAxis<Slices> slices = slices_;
  if (tile.rows > 0 && layout_.part.cuts_tokens)
    slices[kSpatialCut].tokens = tile.inputs[0].size(1);
  return {.device = layout_.mesh.device(),
          .training = request_.is_training,
          .seed = options_.seed,
          .step = request_.step,
          .first_row = tile.first_row,
          .rows = tile.rows,
          .slices = slices,
          .tiles = &data_tiles_,
          .autocast = options_.autocast,
          .documents = is_stand_in ? tile.inputs[0].size(0) : documents_[round],
          .batch_rows = batch_rows_,
          .totals = totals_,
          .next_tokens = is_stand_in ? -1 : next_tokens_[round]};
}

Values PassRunner::Bind(int round, const Tile& tile) const {
  Values values(layout_.part.graph.values);
  for (size_t i = 0; i < tile.inputs.size(); ++i) {
    if (tile.inputs[i].defined()) values[layout_.whole.inputs[i].value] = tile.inputs[i];
  }
  if (request_.is_training) {
    state_.buffers().Bind(layout_.own_tiles[round == kStandIn ? 0 : round], values);
  } else {
    state_.buffers().BindShared(values);
  }
  return values;
}

}  // namespace lockstep
