#include <ATen/ops/empty.h>

#include <map>

#include "worker/engine/train/axes.h"
#include "worker/engine/train/reducer.h"

namespace lockstep {
namespace {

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
        across_teams_(deal_.team_size() > 1 ? replicas_ : setting.mesh.world()),
        stages_(setting.stages),
        users_(setting.users) {}

  void Scatter(int round, int unit, const GradientSource& gradient) override {
    std::vector<at::Tensor> receive(team_->size());
    std::vector<at::Tensor> send(team_->size());
    Arrival& arrival = arrivals_[{round, unit}];
    for (int member = 0; member < team_->size(); ++member) {
      if (gradient) send[member] = gradient(member * part_, part_);
      const std::optional<int> tile = deal_.TileOf(rank_ - team_->rank() + member, round);
      if (!tile) continue;
      receive[member] = member == team_->rank() ? send[member] : at::empty({part_}, options_);
      arrival.terms.push_back({{*tile, *tile + 1}, receive[member]});
    }
    arrival.transfers.push_back(team_->AllToAll(receive, send, dtype()));
  }

  void Fold(int round, int unit) override {
    arrivals_.extract({round, unit})
        .mapped()
        .AddTo(uses_.try_emplace(unit, deal_.tiles).first->second);
  }

  void Combine() override {
    std::vector<std::vector<TileRange>> held(deal_.teams());
    size_t most = 0;
    for (int team = 0; team < deal_.teams(); ++team) {
      held[team] = SubtreesOf(deal_.TilesOfTeam(team), deal_.tiles);
      most = std::max(most, held[team].size());
    }
    for (auto& [unit, sum] : uses_) {
      const auto own = sum.Take();
      // Where the part is the shard, its memory can take the total.
      if (!shard_.defined() && part_ == chunk_ * replicas_.size()) shard_ = own[0].sum;
      Arrival& arrival = totals_.emplace_back();
      for (size_t k = 0; k < most; ++k) {
        std::vector<at::Tensor> receive(held.size());
        std::vector<at::Tensor> send(held.size());
        for (int team = 0; team < deal_.teams(); ++team) {
          if (k < own.size()) send[team] = own[k].sum.narrow(0, ChunkOf(team) * chunk_, chunk_);
          if (k >= held[team].size()) continue;
          receive[team] = team == across_teams_.rank() ? send[team] : at::empty({chunk_}, options_);
          arrival.terms.push_back({held[team][k], receive[team]});
        }
        arrival.transfers.push_back(across_teams_.AllToAll(receive, send, dtype()));
      }
    }
  }

  void Spread() override {
    at::Tensor total;
    std::vector<Arrival> totals = std::exchange(totals_, {});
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
  // Sums of subtrees, some of them still on their way.
  struct Arrival {
    void AddTo(TreeSum<at::Tensor>& sum) {
      for (Transfer& transfer : transfers) transfer.Wait();
      std::ranges::sort(terms, {}, [](const auto& term) { return term.tiles.begin; });
      for (auto& term : terms) sum.Add(term.tiles, std::move(term.sum));
    }

    std::vector<TreeSum<at::Tensor>::Subtree> terms;
    std::vector<Transfer> transfers;
  };

  at::ScalarType dtype() const { return options_.dtype().toScalarType(); }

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

  std::map<std::pair<int, int>, Arrival> arrivals_;
  std::map<int, TreeSum<at::Tensor>, std::greater<>> uses_;  // By unit, the last first.
  std::vector<Arrival> totals_;
  at::Tensor shard_;
  Transfer spreading_;
};

}  // namespace

std::unique_ptr<Reducer> MakeOrderedReducer(const ReducerSetting& setting) {
  return std::make_unique<OrderedReducer>(setting);
}

}  // namespace lockstep
