#include "worker/engine/schedule/schedule.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

class Scheduler {
 public:
  Scheduler(std::span<const Bucket> buckets, int units, const Deal& deal, int rank)
      : buckets_(buckets),
        deal_(deal),
        rounds_(deal.Rounds(rank)),
        needs_(units),
        gathered_(buckets.size()) {
    for (int bucket = 0; bucket < std::ssize(buckets); ++bucket) {
      for (const int unit : buckets[bucket].units) needs_[unit].push_back(bucket);
    }
  }

  std::vector<Action> Run(Pass pass) {
    const std::vector<Action> computes = Computes(pass);
    for (size_t i = 0; i < computes.size(); ++i) {
      const auto ahead = std::span(computes).subspan(i, std::min<size_t>(3, computes.size() - i));
      for (const Action& compute : ahead.first(std::min<size_t>(2, ahead.size()))) Gather(compute);
      actions_.push_back(computes[i]);
      Free(computes[i], ahead.subspan(1));
      const std::vector<Action> due = std::exchange(deferred_, {});
      if (computes[i].kind == Action::kBackward) Scatter(computes[i]);
      for (const Action& action : due) Finish(action);
    }
    while (!deferred_.empty()) {
      for (const Action& action : std::exchange(deferred_, {})) Finish(action);
    }
    return std::move(actions_);
  }

 private:
  std::vector<Action> Computes(Pass pass) const {
    const int units = static_cast<int>(needs_.size());
    std::vector<Action> computes;
    for (int round = 0; round < rounds_; ++round) {
      for (int unit = 0; unit < units; ++unit) computes.push_back({Action::kForward, round, unit});
      for (int unit = units - 1; unit >= 0 && pass == Pass::kForwardAndBackward; --unit) {
        computes.push_back({Action::kBackward, round, unit});
      }
    }
    return computes;
  }

  void Gather(const Action& compute) {
    for (const int bucket : needs_[compute.unit]) {
      if (deal_.shard == 1 || gathered_[bucket]) continue;
      gathered_[bucket] = true;
      actions_.push_back({.kind = Action::kGather, .round = compute.round, .bucket = bucket});
    }
  }

  // Keeps what would be gathered again at once for one of the `next` two computes.
  void Free(const Action& compute, std::span<const Action> next) {
    for (const int bucket : needs_[compute.unit]) {
      const auto needs = [&](const Action& later) {
        return std::ranges::binary_search(buckets_[bucket].units, later.unit);
      };
      if (!deal_.frees_parameters() || std::ranges::any_of(next, needs)) continue;
      gathered_[bucket] = false;
      actions_.push_back({.kind = Action::kFree, .round = compute.round, .bucket = bucket});
    }
  }

  void Scatter(const Action& backward) {
    for (const int bucket : needs_[backward.unit]) {
      if (!buckets_[bucket].trainable) continue;
      actions_.push_back({Action::kScatter, backward.round, backward.unit, bucket});
      Follow({Action::kFold, backward.round, backward.unit, bucket}, deal_.team_size() > 1);
    }
  }

  void Finish(const Action& action) {
    actions_.push_back(action);
    const bool is_complete = action.kind == Action::kFold && action.round == rounds_ - 1 &&
                             action.unit == buckets_[action.bucket].units.front();
    if (!is_complete) return;
    actions_.push_back({.kind = Action::kCombine, .round = action.round, .bucket = action.bucket});
    Follow({.kind = Action::kSpread, .round = action.round, .bucket = action.bucket},
           deal_.teams() > 1);
  }

  // An action that awaits a transfer comes after the next compute, which hides the transfer.
  void Follow(const Action& action, bool awaits_transfer) {
    awaits_transfer ? deferred_.push_back(action) : Finish(action);
  }

  std::span<const Bucket> buckets_;
  Deal deal_;
  int rounds_;
  std::vector<std::vector<int>> needs_;  // The buckets of each unit.
  std::vector<bool> gathered_;
  std::vector<Action> deferred_;
  std::vector<Action> actions_;
};

}  // namespace

std::vector<Action> Schedule(std::span<const Bucket> buckets, int units, const Deal& deal, int rank,
                             Pass pass) {
  return Scheduler(buckets, units, deal, rank).Run(pass);
}

}  // namespace lockstep
