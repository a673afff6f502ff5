#include "worker/engine/schedule/schedule.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

namespace lockstep {
namespace {

class Scheduler {
 public:
  Scheduler(std::span<const Bucket> buckets, const Stage& stage, const Deal& deal, int rank,
            Pass pass, Pace pace)
      : buckets_(buckets),
        stage_(stage),
        deal_(deal),
        pass_(pass),
        pace_(pace),
        rounds_(deal.Rounds(rank)),
        needs_(stage.end()),
        gathered_(buckets.size()) {
    for (int bucket = 0; bucket < std::ssize(buckets); ++bucket) {
      if (std::ranges::none_of(buckets[bucket].units, std::bind_front(&Stage::Has, &stage)))
        continue;
      for (const int unit : buckets[bucket].held) {
        if (stage.Has(unit)) needs_[unit].push_back(bucket);
      }
    }
  }

  std::vector<Action> Run() {
    const std::vector<Action> computes = Computes();
    for (size_t i = 0; i < computes.size(); ++i) {
      const auto next =
          std::span(computes).subspan(i + 1, std::min<size_t>(2, computes.size() - i - 1));
      Gather(computes[i]);
      if (pace_.prefetches && !next.empty()) Gather(next[0]);
      Compute(computes[i], next);
      Free(computes[i], next);
      const std::vector<Action> due = std::exchange(deferred_, {});
      if (computes[i].kind == Action::kBackward) Scatter(computes[i]);
      for (const Action& action : due) Finish(action);
    }
    while (!deferred_.empty()) {
      for (const Action& action : std::exchange(deferred_, {})) Finish(action);
    }
    for (const int bucket : tied_) actions_.push_back({.kind = Action::kSpread, .bucket = bucket});
    return std::move(actions_);
  }

 private:
  std::vector<Action> Computes() const {
    const bool has_backward = pass_ == Pass::kForwardAndBackward;
    const int width = pace_.couples_tiles && has_backward ? rounds_ : 1;
    const int ahead = width > 1 ? 0 : LaterStages();
    std::vector<Action> computes;
    for (int round = 0; round < rounds_ + ahead; round += width) {
      for (int unit = stage_.begin(); unit < stage_.end() && round < rounds_; ++unit) {
        computes.push_back({Action::kForward, round, unit, -1, width});
      }
      if (!has_backward || round < ahead) continue;
      for (int unit = stage_.end(); unit-- > stage_.begin();)
        computes.push_back({Action::kBackward, round - ahead, unit, -1, width});
    }
    return computes;
  }

  // A stage that alternates sends to a neighbour while that neighbour sends to it, so each takes
  // the other's message in the same exchange.
  void Compute(const Action& compute, std::span<const Action> next) {
    const auto cross = [&](const Action& of, Action::Kind kind) {
      for (int i = 0; i < of.rounds; ++i) actions_.push_back({kind, of.round + i});
    };
    const auto receive = [&](const Action& of) {
      const bool is_forward = of.kind == Action::kForward;
      if (is_forward ? MeetsEarlier(of) : MeetsLater(of))
        cross(of, is_forward ? Action::kReceiveValues : Action::kReceiveGradients);
    };
    if (!std::exchange(has_received_, false)) receive(compute);
    actions_.push_back(compute);
    const bool is_forward = compute.kind == Action::kForward;
    if (!(is_forward ? MeetsLater(compute) : MeetsEarlier(compute))) return;
    cross(compute, is_forward ? Action::kSendValues : Action::kSendGradients);
    if (next.empty() || next[0].kind == compute.kind || compute.rounds > 1) return;
    // With fewer rounds than stages, the neighbour takes all values before its first backward.
    if (is_forward && compute.round < LaterStages()) return;
    has_received_ = actions_.back().joins_next = true;
    receive(next[0]);
  }

  int LaterStages() const { return stage_.count() - 1 - stage_.index(); }
  bool MeetsEarlier(const Action& compute) const {
    return compute.unit == stage_.begin() && !stage_.is_first();
  }
  bool MeetsLater(const Action& compute) const {
    return compute.unit + 1 == stage_.end() && !stage_.is_last();
  }

  void Gather(const Action& compute) {
    for (const int bucket : needs_[compute.unit]) {
      if ((deal_.shard == 1 && !buckets_[bucket].is_narrow) || gathered_[bucket]) continue;
      gathered_[bucket] = true;
      actions_.push_back({.kind = Action::kGather, .round = compute.round, .bucket = bucket});
    }
  }

  // A prefetch would gather again at once what one of the `next` two computes needs, so that is
  // kept.
  void Free(const Action& compute, std::span<const Action> next) {
    const bool awaits_backward =
        compute.kind == Action::kForward && pass_ == Pass::kForwardAndBackward;
    for (const int bucket : needs_[compute.unit]) {
      const auto needs = [&](const Action& later) {
        return std::ranges::binary_search(buckets_[bucket].held, later.unit) &&
               (pace_.prefetches || (&later == next.data() && later.kind == compute.kind));
      };
      if (!deal_.frees_parameters() || (awaits_backward && buckets_[bucket].stays) ||
          std::ranges::any_of(next, needs))
        continue;
      gathered_[bucket] = false;
      actions_.push_back({.kind = Action::kFree, .round = compute.round, .bucket = bucket});
    }
  }

  void Scatter(const Action& backward) {
    for (const int bucket : needs_[backward.unit]) {
      if (!buckets_[bucket].trainable ||
          !std::ranges::binary_search(buckets_[bucket].units, backward.unit))
        continue;
      for (int round = backward.round; round < backward.round + backward.rounds; ++round) {
        actions_.push_back({Action::kScatter, round, backward.unit, bucket});
        Follow(
            {pace_.relays_in_teams ? Action::kRelay : Action::kFold, round, backward.unit, bucket},
            deal_.team_size() > 1);
      }
    }
  }

  void Finish(const Action& action) {
    actions_.push_back(action);
    if (action.kind == Action::kRelay) {
      deferred_.push_back({action.unit < 0 ? Action::kSpread : Action::kFold, action.round,
                           action.unit, action.bucket});
      return;
    }
    const bool is_complete =
        action.kind == Action::kFold && action.round == rounds_ - 1 &&
        action.unit == *std::ranges::lower_bound(buckets_[action.bucket].units, stage_.begin());
    if (!is_complete) return;
    actions_.push_back({.kind = Action::kCombine, .round = action.round, .bucket = action.bucket});
    // The other stages' uses of a tied weight are complete only at the end of the step.
    if (stage_.HoldersOf(buckets_[action.bucket]).size() > 1) {
      tied_.insert(action.bucket);
      return;
    }
    Follow({.kind = pace_.relays_across_teams ? Action::kRelay : Action::kSpread,
            .round = action.round,
            .bucket = action.bucket},
           deal_.teams() > 1);
  }

  // An action that awaits a transfer comes after the next compute, which hides the transfer.
  void Follow(const Action& action, bool awaits_transfer) {
    awaits_transfer ? deferred_.push_back(action) : Finish(action);
  }

  std::span<const Bucket> buckets_;
  const Stage& stage_;
  Deal deal_;
  Pass pass_;
  Pace pace_;
  int rounds_;
  std::vector<std::vector<int>> needs_;  // The buckets that are whole during each unit.
  std::vector<bool> gathered_;
  bool has_received_ = false;  // For the next compute.
  std::set<int> tied_;
  std::vector<Action> deferred_;
  std::vector<Action> actions_;
};

}  // namespace

std::vector<int> Stage::HoldersOf(const Bucket& bucket) const {
  std::set<int> stages;
  for (const int unit : bucket.units) stages.insert(StageOf(unit));
  return stages.empty() ? std::vector{0} : std::vector(stages.begin(), stages.end());
}

std::vector<Action> Schedule(std::span<const Bucket> buckets, const Stage& stage, const Deal& deal,
                             int rank, Pass pass, Pace pace) {
  return Scheduler(buckets, stage, deal, rank, pass, pace).Run();
}

}  // namespace lockstep
