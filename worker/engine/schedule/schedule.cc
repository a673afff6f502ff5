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
            Pass pass, ScheduleOptions schedule_options)
      : buckets_(buckets),
        stage_(stage),
        deal_(deal),
        pass_(pass),
        schedule_options_(schedule_options),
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

  std::vector<Action> Build() {
    const std::vector<Action> computes = Computes();
    for (size_t i = 0; i < computes.size(); ++i) {
      const auto next =
          std::span(computes).subspan(i + 1, std::min<size_t>(2, computes.size() - i - 1));
      AllGather(computes[i]);
      if (schedule_options_.prefetches && !next.empty()) AllGather(next[0]);
      Compute(computes[i], next);
      Free(computes[i], next);
      const std::vector<Action> due = std::exchange(deferred_, {});
      if (computes[i].kind == Action::kBackward) ReduceScatter(computes[i]);
      for (const Action& action : due) Finish(action);
    }
    while (!deferred_.empty()) {
      for (const Action& action : std::exchange(deferred_, {})) Finish(action);
    }
    for (const int bucket : tied_)
      actions_.push_back({.kind = Action::kAllGatherTotal, .bucket = bucket});
    return std::move(actions_);
  }

 private:
  // Lists the forwards and backwards alone. In a pipeline their order is 1F1B.
  std::vector<Action> Computes() const {
    const bool has_backward = pass_ == Pass::kForwardAndBackward;
    const int width = schedule_options_.couples_tiles ? rounds_ : 1;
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

  // Adds a forward or a backward with its pipeline transfers. In the steady state of 1F1B two
  // neighbours send to each other at once, so a send is joined with the following receive.
  void Compute(const Action& compute, std::span<const Action> next) {
    const auto transfer = [&](const Action& of, Action::Kind kind) {
      for (int i = 0; i < of.rounds; ++i) actions_.push_back({kind, of.round + i});
    };
    const auto receive = [&](const Action& of) {
      const bool is_forward = of.kind == Action::kForward;
      if (is_forward ? IsAtEarlierBoundary(of) : IsAtLaterBoundary(of))
        transfer(of, is_forward ? Action::kReceiveValues : Action::kReceiveGradients);
    };
    if (!std::exchange(has_received_, false)) receive(compute);
    actions_.push_back(compute);
    const bool is_forward = compute.kind == Action::kForward;
    if (!(is_forward ? IsAtLaterBoundary(compute) : IsAtEarlierBoundary(compute))) return;
    transfer(compute, is_forward ? Action::kSendValues : Action::kSendGradients);
    if (next.empty() || next[0].kind == compute.kind || compute.rounds > 1) return;
    // If there are fewer rounds than stages, the next stage takes all values before its first
    // backward, and has no gradient to send yet.
    if (is_forward && compute.round < LaterStages()) return;
    has_received_ = actions_.back().joins_next = true;
    receive(next[0]);
  }

  int LaterStages() const { return stage_.count() - 1 - stage_.index(); }
  bool IsAtEarlierBoundary(const Action& compute) const {
    return compute.unit == stage_.begin() && !stage_.is_first();
  }
  bool IsAtLaterBoundary(const Action& compute) const {
    return compute.unit + 1 == stage_.end() && !stage_.is_last();
  }

  void AllGather(const Action& compute) {
    for (const int bucket : needs_[compute.unit]) {
      const bool is_whole = DealOf(buckets_[bucket], deal_).shard == 1;
      if ((is_whole && !buckets_[bucket].is_narrow) || gathered_[bucket]) continue;
      gathered_[bucket] = true;
      actions_.push_back({.kind = Action::kAllGather, .round = compute.round, .bucket = bucket});
    }
  }

  // Frees the buckets that `compute` has used. A bucket stays if one of the `next` two computes
  // needs it so soon that it would be all-gathered again at once.
  void Free(const Action& compute, std::span<const Action> next) {
    const bool awaits_backward =
        compute.kind == Action::kForward && pass_ == Pass::kForwardAndBackward;
    for (const int bucket : needs_[compute.unit]) {
      const auto needs = [&](const Action& later) {
        return std::ranges::binary_search(buckets_[bucket].held, later.unit) &&
               (schedule_options_.prefetches ||
                (&later == next.data() && later.kind == compute.kind));
      };
      if (!DealOf(buckets_[bucket], deal_).frees_parameters() ||
          (awaits_backward && buckets_[bucket].stays_gathered) || std::ranges::any_of(next, needs))
        continue;
      gathered_[bucket] = false;
      actions_.push_back({.kind = Action::kFree, .round = compute.round, .bucket = bucket});
    }
  }

  void ReduceScatter(const Action& backward) {
    for (const int bucket : needs_[backward.unit]) {
      if (!buckets_[bucket].trainable ||
          !std::ranges::binary_search(buckets_[bucket].units, backward.unit))
        continue;
      for (int round = backward.round; round < backward.round + backward.rounds; ++round) {
        actions_.push_back({Action::kReduceScatter, round, backward.unit, bucket});
        FinishOrDefer(
            {schedule_options_.two_hops_within_groups ? Action::kSecondHop : Action::kAccumulate,
             round, backward.unit, bucket},
            DealOf(buckets_[bucket], deal_).reduction_group_size() > 1);
      }
    }
  }

  // Adds one action of a gradient sum, and schedules the action that follows from it.
  void Finish(const Action& action) {
    actions_.push_back(action);
    if (action.kind == Action::kSecondHop) {
      deferred_.push_back({action.unit < 0 ? Action::kAllGatherTotal : Action::kAccumulate,
                           action.round, action.unit, action.bucket});
      return;
    }
    const bool is_complete =
        action.kind == Action::kAccumulate && action.round == rounds_ - 1 &&
        action.unit == *std::ranges::lower_bound(buckets_[action.bucket].units, stage_.begin());
    if (!is_complete) return;
    actions_.push_back(
        {.kind = Action::kReduceAcrossGroups, .round = action.round, .bucket = action.bucket});
    // The other stages' uses of a tied weight are complete only at the end of the step.
    if (stage_.HoldersOf(buckets_[action.bucket]).size() > 1) {
      tied_.insert(action.bucket);
      return;
    }
    FinishOrDefer({.kind = schedule_options_.two_hops_across_groups ? Action::kSecondHop
                                                                    : Action::kAllGatherTotal,
                   .round = action.round,
                   .bucket = action.bucket},
                  deal_.reduction_groups() > 1);
  }

  // Defers an action that waits for a transfer until after the next compute, so that the transfer
  // overlaps with that compute.
  void FinishOrDefer(const Action& action, bool awaits_transfer) {
    awaits_transfer ? deferred_.push_back(action) : Finish(action);
  }

  std::span<const Bucket> buckets_;
  const Stage& stage_;
  Deal deal_;
  Pass pass_;
  ScheduleOptions schedule_options_;
  int rounds_;
  std::vector<std::vector<int>> needs_;  // The buckets that are whole during each unit.
  std::vector<bool> gathered_;
  bool has_received_ = false;  // Whether the next compute's receive is in the list already.
  std::set<int> tied_;         // The buckets that other stages hold too.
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
                             int rank, Pass pass, ScheduleOptions schedule_options) {
  return Scheduler(buckets, stage, deal, rank, pass, schedule_options).Build();
}

}  // namespace lockstep
