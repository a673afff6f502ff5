#include <ATen/ops/empty.h>

#include <array>
#include <map>

#include "worker/engine/mesh/axes.h"
#include "worker/engine/mesh/ordered_scatter.h"
#include "worker/engine/state/reducer.h"

namespace lockstep {
namespace {

Communicator& AcrossTeams(const Mesh& mesh, const Deal& deal) {
  return deal.team_size() > 1 ? mesh.group(kReplicateAxis) : mesh.world();
}

// Within a team, each member sums one part of the bucket over the team's tiles. The members that
// hold the same part in all teams then divide it again, so that each adds up one chunk over all
// tiles; and the replicas of a shard gather its chunks.
class OrderedReducer final : public Reducer {
 public:
  explicit OrderedReducer(const ReducerSetting& setting)
      : deal_(setting.deal),
        rank_(setting.mesh.rank()),
        options_(setting.options),
        part_(setting.elements / deal_.team_size()),
        chunk_(setting.elements / deal_.ranks()),
        team_(deal_.team_size() > 1 ? &setting.mesh.group(kShardAxis) : &alone_),
        replicas_(setting.mesh.group(kReplicateAxis)),
        across_teams_(AcrossTeams(setting.mesh, deal_)),
        stages_(setting.stages),
        users_(setting.users) {}

  void Scatter(int round, int unit, const GradientSource& gradient) override {
    OrderedScatter::Layout layout = {deal_.tiles, {}, part_ * team_->size(), options_};
    for (int member = 0; member < team_->size(); ++member) {
      const std::optional<int> tile = deal_.TileOf(rank_ - team_->rank() + member, round);
      layout.held.push_back(tile ? TileRange{*tile, *tile + 1} : TileRange());
    }
    rounds_.try_emplace(
        {round, unit}, *team_, layout,
        [&](size_t /*subtree*/, int64_t begin, int64_t length) { return gradient(begin, length); });
  }

  void Relay() override {
    for (auto& [key, scatter] : rounds_) scatter.Relay();
    for (OrderedScatter& scatter : totals_) scatter.Relay();
  }

  void Fold(int round, int unit) override {
    rounds_.extract({round, unit})
        .mapped()
        .AddTo(uses_.try_emplace(unit, deal_.tiles).first->second);
  }

  void Combine() override {
    OrderedScatter::Layout layout = {deal_.tiles, {}, part_, options_};
    for (int team = 0; team < deal_.teams(); ++team) {
      layout.held.push_back(deal_.TilesOfTeam(team));
      layout.pieces.push_back(ChunkOf(team));
    }
    for (auto& [unit, sum] : uses_) {
      const auto own = sum.Take();
      // Where the part is the shard, its memory can take the total.
      if (!shard_.defined() && part_ == chunk_ * replicas_.size()) shard_ = own[0].sum;
      totals_.emplace_back(across_teams_, layout,
                           [&](size_t subtree, int64_t begin, int64_t length) {
                             return own[subtree].sum.narrow(0, begin, length);
                           });
    }
  }

  void Spread() override {
    at::Tensor total;
    std::vector<OrderedScatter> totals = std::exchange(totals_, {});
    auto own = totals.begin();
    for (const int user : users_) {
      TreeSum<at::Tensor> sum(deal_.tiles);
      if (user == stages_.rank()) own++->AddTo(sum);
      const at::Tensor use =
          user == stages_.rank() ? sum.Take()[0].sum : at::empty({chunk_}, options_);
      stages_.Broadcast(use, user).Wait();
      total = total.defined() ? total.add_(use) : use;
    }
    if (!shard_.defined()) shard_ = at::empty({chunk_ * replicas_.size()}, options_);
    const at::Tensor place = shard_.narrow(0, replicas_.rank() * chunk_, chunk_);
    if (place.const_data_ptr() != total.const_data_ptr()) place.copy_(total);
    spreading_ = replicas_.AllGather(shard_);
  }

  at::Tensor Finish() override {
    spreading_.Wait();
    return shard_;
  }

 private:
  // Which chunk of the part a team's member adds up. It lies within that rank's shard.
  int64_t ChunkOf(int team) const {
    if (deal_.team_size() > 1) return team;
    return int64_t{team % deal_.shard} * deal_.replicate + team / deal_.shard;
  }

  Deal deal_;
  int rank_;
  at::TensorOptions options_;
  int64_t part_;
  int64_t chunk_;
  Communicator alone_;
  Communicator* team_;
  Communicator& replicas_;
  Communicator& across_teams_;
  Communicator& stages_;
  std::vector<int> users_;

  std::map<std::pair<int, int>, OrderedScatter> rounds_;     // By round and unit.
  std::map<int, TreeSum<at::Tensor>, std::greater<>> uses_;  // By unit, the last first.
  std::vector<OrderedScatter> totals_;
  at::Tensor shard_;
  Transfer spreading_;
};

}  // namespace

void FindRelays(const Mesh& mesh, const Deal& deal, Pace& pace) {
  std::array<int64_t, 2> relays = {
      deal.team_size() > 1 && OrderedScatter::Relays(mesh.group(kShardAxis)) ? 1 : 0,
      OrderedScatter::Relays(AcrossTeams(mesh, deal)) ? 1 : 0};
  mesh.world().SumIntegers(relays);
  pace.relays_in_teams = relays[0] > 0;
  pace.relays_across_teams = relays[1] > 0;
}

std::unique_ptr<Reducer> MakeOrderedReducer(const ReducerSetting& setting) {
  return std::make_unique<OrderedReducer>(setting);
}

}  // namespace lockstep
