#include "worker/engine/plan/price.h"

#include <map>

#include "common/spec/arithmetic.h"
#include "common/spec/run_spec.h"
#include "worker/engine/execute/pass_runner.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/optim/optimizer.h"
#include "worker/engine/state/parameters.h"

namespace lockstep {
namespace {

int64_t BytesOf(const State& state) {
  return state.elements() * static_cast<int64_t>(c10::elementSize(state.dtype));
}

int64_t BytesOf(const Part& part, std::span<const ValueId> values) {
  int64_t bytes = 0;
  for (const ValueId value : values) {
    if (part.shapes[value].isTensor())
      bytes += static_cast<int64_t>(part.shapes[value].toTensor().nbytes());
  }
  return bytes;
}

ExpertSharing SharingOf(const Task& task) {
  const int ranks = task.deal.expert;
  return {ranks,
          task.cut.is_of_tokens ? ranks : std::ssize(SubtreesOf({0, ranks}, task.deal.tiles))};
}

class Pricer {
 public:
  Pricer(const Task& task, const TileCosts& costs, const Stage& stage, int rank, int64_t subtrees)
      : task_(task),
        deal_(task.deal),
        graph_(costs.part.graph),
        buckets_(costs.buckets),
        stage_(stage),
        rank_(rank),
        subtrees_(subtrees),
        is_ordered_(task.spec.reduction() != v1::JobSpec::NATIVE) {
    const std::vector<int> tiles = deal_.TilesOf(rank);
    now_.set_tiles(static_cast<int>(tiles.size()));
    int64_t parameters = 0;
    int64_t optimizer = 0;
    for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
      if (std::ranges::count(stage.HoldersOf(buckets_[bucket]), stage.index()) == 0) continue;
      const Deal deal = DealFor(bucket);
      if (!deal.frees_parameters()) parameters += WholeBytes(bucket);
      if (deal.frees_parameters() || buckets_[bucket].is_narrow)
        parameters += Bytes(bucket) / deal.shard;
      if (buckets_[bucket].trainable) optimizer += PriceUpdate(costs.part, bucket);
    }
    for (const State& state : graph_.state) {
      if (state.role == State::kConstant) parameters += BytesOf(state);
      if (state.role == State::kWritten) parameters += BytesOf(state) * now_.tiles();
    }
    now_.set_parameter_bytes(parameters);
    now_.set_optimizer_bytes(optimizer);
    resting_bytes_ = parameters + now_.optimizer_bytes();
    for (const int tile : tiles) {
      for (const at::Tensor& input :
           task.samples.Shapes(task.RowsOf(tile, task.spec.batch_size()))) {
        if (input.defined()) Activations(static_cast<int64_t>(input.nbytes()));
      }
    }
  }

  // Accounts for one action. `tile` is null if the rank has no micro-batch in the action's round.
  void Take(const Action& action, const TileCosts* tile) {
    const int64_t bytes = action.bucket < 0 ? 0 : Bytes(action.bucket);
    const Deal deal = action.bucket < 0 ? deal_ : DealFor(action.bucket);
    const int64_t part = bytes / deal.reduction_group_size();
    switch (action.kind) {
      case Action::kAllGather:
        SendToShards(deal, WholeBytes(action.bucket) / deal.shard);
        if (deal.frees_parameters())
          now_.set_parameter_bytes(now_.parameter_bytes() + WholeBytes(action.bucket));
        break;
      case Action::kFree:
        now_.set_parameter_bytes(now_.parameter_bytes() - WholeBytes(action.bucket));
        break;
      case Action::kForward:
      case Action::kBackward:
        if (tile != nullptr) Compute(action, *tile);
        break;
      case Action::kReceiveValues:
      case Action::kSendValues:
      case Action::kReceiveGradients:
      case Action::kSendGradients:
        if (tile != nullptr) Cross(action, *tile);
        break;
      case Action::kReduceScatter: {
        const int64_t own = Subtrees(deal, RankIn(deal), action.round);
        if (deal.reduction_group_size() > 1) SendToShards(deal, own * part);
        const int64_t outgoing = own * (deal.reduction_group_size() - 1);
        // Autograd's own gradients live until they are packed.
        Keep(action.bucket, (outgoing + std::ssize(Arrivals(deal, action.round))) * part,
             own * (deal.width > 1 ? bytes : WholeBytes(action.bucket)));
        break;
      }
      case Action::kSecondHop:
        break;
      case Action::kAccumulate:
        Accumulate(action, part);
        break;
      case Action::kReduceAcrossGroups:
        ReduceAcrossGroups(action.bucket);
        break;
      case Action::kAllGatherTotal:
        Send(kReplicateAxis, bytes / deal.ranks() * (deal.replicate - 1));
        Send(kPipelineAxis, bytes / (is_ordered_ ? deal.ranks() : deal.reduction_group_size()) *
                                (std::ssize(stage_.HoldersOf(buckets_[action.bucket])) - 1));
        Keep(action.bucket, bytes / deal.shard - gradients_[action.bucket]);
        break;
    }
    Note(now_);
  }

  // Accounts for an action of the pass that counts the experts' loads, which keeps nothing.
  void TakeForCounting(const Action& action, const TileCosts* tile) {
    const v1::RankPlan before = now_;
    Take(action, tile);
    now_ = before;
  }

  v1::RankPlan Result() {
    for (const auto& [axis, bytes] : sent_) {
      if (bytes > 0) (*peak_.mutable_sent_bytes_by_axis())[axis] = bytes;
      peak_.set_sent_bytes(peak_.sent_bytes() + bytes);
    }
    peak_.set_tensor_all_reduce_bytes(all_reduced_);
    if (task_.spec.cuda_graphs())
      peak_.set_graph_pool_bytes(peak_.peak_tensor_bytes() - resting_bytes_);
    return peak_;
  }

 private:
  int64_t Bytes(int bucket) const {
    const State& first = graph_.state[buckets_[bucket].members[0].parameter];
    return buckets_[bucket].elements * static_cast<int64_t>(c10::elementSize(first.dtype));
  }

  int64_t WholeBytes(int bucket) const {
    return Bytes(bucket) / (buckets_[bucket].is_narrow ? 2 : 1);
  }

  Deal DealFor(int bucket) const { return DealOf(buckets_[bucket], deal_); }
  int RankIn(const Deal& deal) const { return rank_ / deal.width; }
  static int64_t Subtrees(const Deal& deal, int rank, int round) {
    return std::ssize(SubtreesOf(deal.TilesIn(rank, round), deal.tiles));
  }

  void Send(const char* axis, int64_t bytes) { sent_[axis] += bytes; }
  // Sends that much to each other rank that shards a bucket. For all but stacks, the expert axis
  // has some of those.
  void SendToShards(const Deal& deal, int64_t bytes) {
    Send(kExpertAxis, bytes * (deal.expert - 1));
    Send(kShardAxis, bytes * (deal.shard - deal.expert));
  }

  // Returns the size of the rank's optimizer state for a bucket, and notes what its update sends.
  int64_t PriceUpdate(const Part& part, int bucket) {
    const Deal deal = DealFor(bucket);
    const Bucket& contents = buckets_[bucket];
    double weighted_slots = 0;
    double elements = 0;
    for (const Bucket::Member& member : contents.members) {
      const Part::Origin& origin = part.origins[member.parameter];
      weighted_slots += static_cast<double>(member.elements * task_.OptimizerSlots(origin.index));
      elements += static_cast<double>(member.elements);
      const auto& rule = task_.rules[origin.index].update;
      const auto dtype = rule ? rule->MixesIn(graph_.state[member.parameter].dtype) : std::nullopt;
      if (!dtype) continue;
      // At most, a rank's shard goes to other ranks, and it returns as much to them and to each
      // copy of itself. The ranks that hold a copy take turns.
      const int64_t shard =
          member.elements * static_cast<int64_t>(c10::elementSize(*dtype)) / deal.shard;
      const int tensor = task_.spec.mesh().tensor();
      const int64_t copies =
          deal.replicate * SampleRanks(task_.spec.mesh()) * (origin.stripe ? 1 : tensor);
      const bool is_whole = deal.shard == 1 && (!origin.stripe || tensor == 1);
      Send("optimizer", is_whole ? shard - shard / copies : shard + shard / copies);
    }
    return std::llround(static_cast<double>(Bytes(bucket)) / deal.shard * weighted_slots /
                        std::max(elements, 1.0));
  }

  void Compute(const Action& action, const TileCosts& tile) {
    const UnitMemory& memory = tile.memory[action.unit];
    const bool is_forward = action.kind == Action::kForward;
    const bool runs_twice =
        task_.memory_options.recomputes && action.unit + 1 < std::ssize(tile.memory);
    const int64_t kept = runs_twice ? memory.outputs : memory.kept;
    const int64_t backward_peak =
        runs_twice ? std::max(memory.forward_peak, memory.kept + memory.backward_peak) - kept
                   : memory.backward_peak;
    Activations(is_forward ? kept : -kept, is_forward ? memory.forward_peak : backward_peak);
    const Graph& graph = tile.part.graph;
    for (int index = graph.units[action.unit].begin; index < graph.units[action.unit].end;
         ++index) {
      const Node& node = graph.nodes[index];
      if (node.op.Is(OperatorTraits::Kind::kExperts))
        Route(node, tile.part,
              is_forward ? 1 : (runs_twice ? 1 : 0) + (node.records_gradient ? 1 : 0));
      if (!node.op.Is(OperatorTraits::Kind::kMove)) continue;
      const std::vector<ValueId> reads = ValuesOf(node);
      if (is_forward || runs_twice) Shift(node.move, node.axis, tile.part, reads);
      if (is_forward || !tile.has_gradient[reads[0]]) continue;
      // A stack has a gradient for each micro-batch that the rank serves.
      const int times =
          tile.stacks.contains(reads[0]) && node.axis == kSpatialCut ? deal_.expert : 1;
      for (int i = 0; i < times; ++i)
        Shift(node.move.Adjoint(), node.axis, tile.part, node.results);
    }
  }

  // With even routing, a rank sends its routed rows out, and as many results back, in each trip.
  void Route(const Node& node, const Part& part, int trips) {
    const int64_t choices = part.shapes[node.arguments[kExpertsChoices].value].toTensor().size(1);
    Send(kExpertAxis,
         2 * choices * trips * BytesOf(part, node.results) * (deal_.expert - 1) / deal_.expert);
  }

  void Shift(const Move& move, CutAxis axis, const Part& part, std::span<const ValueId> inputs) {
    const int ranks =
        axis == kTensorCut ? task_.spec.mesh().tensor() : SampleRanks(task_.spec.mesh());
    const char* name = axis == kTensorCut ? kTensorAxis
                       : part.cuts_tokens ? kContextAxis
                                          : kSpatialAxis;
    const int64_t first = BytesOf(part, inputs.first(1));
    if (move.kind == Move::kReduce) {
      // The first rank's slices stand for any rank's.
      const int slices = task_.cut.slices[axis];
      // 16-bit terms travel in fp32.
      const int64_t sum = first * (part.shapes[inputs[0]].toTensor().element_size() == 2 ? 2 : 1);
      Send(name, (std::ssize(SubtreesOf(PartOf(slices, ranks, 0), slices)) + 1) * sum *
                     (ranks - 1) / ranks);
      if (axis == kTensorCut) all_reduced_ += first;
    } else if (move.kind == Move::kRecut) {
      Send(name, BytesOf(part, inputs) * (ranks - 1) / ranks);
    } else if (move.kind == Move::kGather) {
      Send(name, BytesOf(part, inputs) * (ranks - 1));
    } else if ((move.kind == Move::kExtend || move.kind == Move::kFold) && ranks > 1) {
      Send(name,
           2 * move.cut.overlap * first / part.shapes[inputs[0]].toTensor().size(move.cut.dim));
    }
  }

  // Gradients are taken to be as large as all the values that cross.
  void Cross(const Action& action, const TileCosts& tile) {
    const bool is_earlier =
        action.kind == Action::kReceiveValues || action.kind == Action::kSendGradients;
    const int boundary = is_earlier ? stage_.begin() : stage_.end();
    const auto [known, is_new] = crossing_.try_emplace({&tile, boundary});
    if (is_new) known->second = BytesOf(tile.part, tile.flow.Crossing(boundary));
    if (action.kind == Action::kSendValues || action.kind == Action::kSendGradients)
      Send(kPipelineAxis, known->second);
    if (is_earlier)
      Activations(action.kind == Action::kReceiveValues ? known->second : -known->second);
  }

  // The subtrees whose sums reach this rank in a round, its own included.
  std::vector<TileRange> Arrivals(const Deal& deal, int round) const {
    const int members = deal.reduction_group_size();
    std::vector<TileRange> subtrees;
    for (int member = 0; member < members; ++member) {
      const TileRange tiles = deal.TilesIn(RankIn(deal) / members * members + member, round);
      std::ranges::copy(SubtreesOf(tiles, deal.tiles), std::back_inserter(subtrees));
    }
    return subtrees;
  }

  void Accumulate(const Action& action, int64_t part) {
    const Deal deal = DealFor(action.bucket);
    TreeSum<int>& sum = sums_.try_emplace({action.bucket, action.unit}, deal.tiles).first->second;
    const std::vector<TileRange> arrivals = Arrivals(deal, action.round);
    const int64_t before =
        std::ssize(sum.subtrees()) + std::ssize(arrivals) +
        Subtrees(deal, RankIn(deal), action.round) * (deal.reduction_group_size() - 1);
    // The native reducer keeps only one running sum.
    for (const TileRange tiles : arrivals) {
      if (is_ordered_ || sum.subtrees().empty()) sum.Add(tiles, 0);
    }
    Keep(action.bucket, (std::ssize(sum.subtrees()) - before) * part);
  }

  void ReduceAcrossGroups(int bucket) {
    const Deal deal = DealFor(bucket);
    const int64_t uses =
        std::ranges::count_if(buckets_[bucket].units, std::bind_front(&Stage::Has, &stage_));
    const int64_t chunk = Bytes(bucket) / deal.ranks();
    const int groups = deal.reduction_groups();
    const TileRange tiles = deal.TilesOfReductionGroup(deal.ReductionGroupOf(RankIn(deal)));
    const int64_t own = is_ordered_ ? uses * std::ssize(SubtreesOf(tiles, deal.tiles)) : 1;
    Keep(bucket, ((is_ordered_ ? uses * subtrees_ : groups) - own) * chunk);
    Send(kReplicateAxis, own * chunk * (groups - groups / deal.replicate));
    Send(kShardAxis, own * chunk * (groups / deal.replicate - 1));
  }

  void Keep(int bucket, int64_t bytes, int64_t scratch = 0) {
    gradients_[bucket] += bytes;
    now_.set_gradient_bytes(now_.gradient_bytes() + bytes + scratch);
    Note(now_);
    now_.set_gradient_bytes(now_.gradient_bytes() - scratch);
  }

  void Activations(int64_t change, int64_t peak = 0) {
    now_.set_activation_bytes(now_.activation_bytes() + peak);
    Note(now_);
    now_.set_activation_bytes(now_.activation_bytes() - peak + change);
  }

  void Note(const v1::RankPlan& state) {
    const int64_t total = state.parameter_bytes() + state.gradient_bytes() +
                          state.optimizer_bytes() + state.activation_bytes();
    if (total <= peak_.peak_tensor_bytes()) return;
    peak_ = state;
    peak_.set_peak_tensor_bytes(total);
  }

  const Task& task_;
  Deal deal_;
  const Graph& graph_;
  const std::vector<Bucket>& buckets_;
  const Stage& stage_;
  int rank_;
  int64_t subtrees_;
  bool is_ordered_;
  std::map<std::pair<int, int>, TreeSum<int>> sums_;
  std::map<int, int64_t> gradients_;  // The bytes of gradients held for each bucket.
  std::map<std::pair<const TileCosts*, int>, int64_t> crossing_;
  std::map<std::string, int64_t> sent_;
  int64_t all_reduced_ = 0;
  int64_t resting_bytes_ = 0;  // What stays allocated between steps.
  v1::RankPlan now_;
  v1::RankPlan peak_;
};

}  // namespace

TileCosts::TileCosts(const Task& task, Part rank_part)
    : part(std::move(rank_part)),
      flow(part.graph),
      buckets(BucketsOf(part.graph, flow, task.deal.ranks(), task.memory_options,
                        task.autocast.has_value())),
      schedule_options{task.memory_options.prefetches, CouplesTiles(part.graph)} {
  std::vector<int> narrow;
  for (const Bucket& bucket : buckets) {
    for (const Bucket::Member& member : bucket.members) {
      if (bucket.is_narrow) narrow.push_back(member.parameter);
    }
  }
  if (task.autocast) part.shapes = UnderAutocast(part.graph, std::move(part.shapes), narrow);
  memory = EstimateActivations(part.graph, flow, part.shapes, task.autocast.has_value(),
                               task.spec.device() == v1::CUDA ? Kernels::kGpu
                               : IsPortable(task.spec)        ? Kernels::kPortable
                                                              : Kernels::kCpuVendor,
                               SharingOf(task));
  GradientReach reach(part.graph);
  for (const Node& node : part.graph.nodes) reach.Visit(node, part.shapes);
  for (ValueId value = 0; value < part.graph.values; ++value)
    has_gradient.push_back(reach.Reaches(value));
  for (const State& state : part.graph.state) {
    if (state.is_stack) stacks.insert(state.value);
  }
}

int64_t SubtreesOfAllGroups(const Deal& deal) {
  int64_t count = 0;
  for (int group = 0; group < deal.reduction_groups(); ++group)
    count += std::ssize(SubtreesOf(deal.TilesOfReductionGroup(group), deal.tiles));
  return count;
}

v1::RankPlan Price(const Task& task, const Stage& stage, int rank, int64_t subtrees,
                   const std::function<const TileCosts&(int)>& costs) {
  const TileCosts& first = costs(task.deal.TilesOf(rank)[0]);
  Pricer pricer(task, first, stage, rank, subtrees);
  const auto walk = [&](Pass pass, void (Pricer::*take)(const Action&, const TileCosts*)) {
    for (const Action& action :
         Schedule(first.buckets, stage, task.deal, rank, pass, first.schedule_options)) {
      for (int round = action.round; round < action.round + action.rounds; ++round) {
        const std::optional<int> tile = task.deal.TileOf(rank, round);
        (pricer.*take)(action, tile ? &costs(*tile) : nullptr);
      }
    }
  };
  if (CountsLoadsFirst(first.part.graph, task.deal))
    walk(Pass::kForwardOnly, &Pricer::TakeForCounting);
  walk(Pass::kForwardAndBackward, &Pricer::Take);
  return pricer.Result();
}

}  // namespace lockstep
