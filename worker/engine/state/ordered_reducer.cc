#include <ATen/ops/empty.h>

#include <array>
#include <map>

#include "worker/engine/mesh/axes.h"
#include "worker/engine/mesh/ordered_scatter.h"
#include "worker/engine/state/reducer.h"

namespace lockstep {
namespace {

Communicator& AcrossGroups(const Mesh& mesh, const Deal& deal) {
  return deal.reduction_group_size() > 1 ? mesh.group(kReplicateAxis) : mesh.world();
}

// The sum has three phases. Within a reduction group, each member sums one *part* of the bucket
// over the group's micro-batches. The members that hold the same part in all groups then divide it
// again, so that each sums one *chunk* over all micro-batches. Last, a shard's replicas all-gather
// its chunks.
class OrderedReducer final : public Reducer {
 public:
  explicit OrderedReducer(const ReducerSetting& setting)
      : deal_(setting.deal),
        rank_(setting.mesh.rank()),
        options_(setting.options),
        part_(setting.elements / deal_.reduction_group_size()),
        chunk_(setting.elements / deal_.ranks()),
        group_(deal_.reduction_group_size() > 1 ? &setting.mesh.group(kShardAxis) : &alone_),
        replicas_(setting.mesh.group(kReplicateAxis)),
        across_groups_(AcrossGroups(setting.mesh, deal_)),
        stages_(setting.stages),
        users_(setting.users) {}

  void ReduceScatter(int round, int unit, const GradientSource& gradient) override {
    OrderedScatter::Layout layout = {deal_.tiles, {}, part_ * group_->size(), options_};
    for (int member = 0; member < group_->size(); ++member)
      layout.held.push_back(deal_.TilesIn(rank_ - group_->rank() + member, round));
    rounds_.try_emplace({round, unit}, *group_, layout, gradient);
  }

  void StartSecondHop() override {
    for (auto& [key, scatter] : rounds_) scatter.StartSecondHop();
    for (OrderedScatter& scatter : totals_) scatter.StartSecondHop();
  }

  void Accumulate(int round, int unit) override {
    rounds_.extract({round, unit})
        .mapped()
        .AddTo(uses_.try_emplace(unit, deal_.tiles).first->second);
  }

  void ReduceAcrossGroups() override {
    OrderedScatter::Layout layout = {deal_.tiles, {}, part_, options_};
    for (int group = 0; group < deal_.reduction_groups(); ++group) {
      layout.held.push_back(deal_.TilesOfReductionGroup(group));
      layout.pieces.push_back(ChunkOf(group));
    }
    for (auto& [unit, sum] : uses_) {
      const auto own = sum.Take();
      // If this rank's part is exactly its shard, the total can reuse the part's memory.
      if (!shard_.defined() && part_ == chunk_ * replicas_.size()) shard_ = own[0].sum;
      totals_.emplace_back(across_groups_, layout, own);
    }
  }

  void AllGatherTotal() override {
    at::Tensor total;
    std::vector<OrderedScatter> totals = std::exchange(totals_, {});
    auto own = totals.begin();
    for (const int user : users_) {
      const at::Tensor use =
          user == stages_.rank() ? own++->Total() : at::empty({chunk_}, options_);
      stages_.Broadcast(use, user).Wait();
      total = total.defined() ? total.add_(use) : use;
    }
    if (!shard_.defined()) shard_ = at::empty({chunk_ * replicas_.size()}, options_);
    const at::Tensor place = shard_.narrow(0, replicas_.rank() * chunk_, chunk_);
    if (place.const_data_ptr() != total.const_data_ptr()) place.copy_(total);
    all_gather_ = replicas_.AllGather(shard_);
  }

  at::Tensor Finish() override {
    all_gather_.Wait();
    return shard_;
  }

 private:
  // Returns the chunk of the part that a group's member sums. The chunk lies in that rank's shard.
  int64_t ChunkOf(int group) const {
    if (deal_.reduction_group_size() > 1) return group;
    return int64_t{group % deal_.shard} * deal_.replicate + group / deal_.shard;
  }

  Deal deal_;
  int rank_;
  at::TensorOptions options_;
  int64_t part_;
  int64_t chunk_;
  Communicator alone_;
  Communicator* group_;
  Communicator& replicas_;
  Communicator& across_groups_;
  Communicator& stages_;
  std::vector<int> users_;

  std::map<std::pair<int, int>, OrderedScatter> rounds_;     // By round and unit.
  std::map<int, TreeSum<at::Tensor>, std::greater<>> uses_;  // By unit, the last first.
  std::vector<OrderedScatter> totals_;
  at::Tensor shard_;
  Transfer all_gather_;
};

}  // namespace

void FindTwoHopSums(const RankLayout& layout, ScheduleOptions& schedule_options) {
  std::array<int64_t, 2> two_hops = {};
  for (const auto& [mesh, deal] :
       {std::pair{&layout.data_mesh, layout.deal}, {&layout.stack_mesh, layout.deal.ForStacks()}}) {
    if (deal.reduction_group_size() > 1 && OrderedScatter::HasTwoHops(mesh->group(kShardAxis)))
      two_hops[0] = 1;
    if (OrderedScatter::HasTwoHops(AcrossGroups(*mesh, deal))) two_hops[1] = 1;
  }
  layout.data_mesh.world().SumIntegers(two_hops);
  schedule_options.two_hops_within_groups = two_hops[0] > 0;
  schedule_options.two_hops_across_groups = two_hops[1] > 0;
}

std::unique_ptr<Reducer> MakeOrderedReducer(const ReducerSetting& setting) {
  return std::make_unique<OrderedReducer>(setting);
}

}  // namespace lockstep
