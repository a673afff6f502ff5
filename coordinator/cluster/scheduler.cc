#include "coordinator/cluster/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/text.h"
#include "coordinator/cluster/recovery.h"
#include "coordinator/cluster/transitions.h"

namespace lockstep {
namespace {

bool IsShrunk(const v1::Run& run) {
  return run.state() == v1::RUNNING && SavesCheckpoints(run) &&
         RankCount(run.mesh()) < RankCount(run.spec().mesh());
}

constexpr int kFirstTurnSteps = 100;

// Orders the runs of a comparison, so that a difference is found early even if they cannot all have
// slots. Probes come first, then the runs that are short of step 100, then those short of step
// 1,000, and so on. The runs of any other job all have the same turn.
int TurnOf(const v1::Job& job, const v1::Run& run) {
  if (!IsComparison(job) || run.has_probe()) return 0;
  int turn = 1;
  for (int64_t end = kFirstTurnSteps; end <= run.step(); end *= 10) ++turn;
  return turn;
}

// The index of each worker, by its lease.
using WorkerIndex = absl::flat_hash_map<std::string_view, size_t>;

// Makes one pass over the jobs. Visit must be called for each of them, in their order.
class Scheduler {
 public:
  Scheduler(std::list<ActiveJob>& jobs, std::vector<WorkerView> workers,
            const std::map<std::string, v1::Team>& teams, AttemptStarter start)
      : workers_(std::move(workers)), teams_(teams), start_(start) {
    WorkerIndex by_lease(workers_.size());
    owners_.reserve(workers_.size());
    for (const WorkerView& view : workers_) {
      by_lease[view.lease] = owners_.size();
      std::vector<int>& owners = owners_.emplace_back(view.worker.slots(), kTaken);
      for (const int slot : view.free_slots) owners[slot] = kFree;
    }
    for (ActiveJob& active : jobs) {
      for (int index = 0; index < active.record.attempts_size(); ++index)
        AddHolder(active, index, by_lease);
    }
  }

  void Visit(ActiveJob& active) {
    const size_t first = passed_;
    while (passed_ < holders_.size() && holders_[passed_].active == &active) ++passed_;
    // The attempts of a stopping job never count as ahead, so any later job may claim their slots.
    if (active.stopping()) return;
    const std::span<Holder> own = std::span(holders_).subspan(first, passed_ - first);
    std::map<int, std::vector<int>> turns;
    for (int index = 0; index < active.job.runs_size(); ++index)
      turns[TurnOf(active.job, active.job.runs(index))].push_back(index);
    for (const auto& [turn, runs] : turns) {
      for (Holder& holder : own) {
        const v1::Run& run = active.RunOf(holder.record());
        // A run that will end soon is not worth a pause.
        if (TurnOf(active.job, run) <= turn || run.spec().steps() - run.step() <= kFirstTurnSteps)
          MoveAhead(holder);
      }
      // The runs have one order whether they hold slots or not. Otherwise two shrunk ones could
      // alternate for ever, each growing into the slots that the other has just left in order to
      // grow.
      for (const int index : runs) {
        if (active.stopping()) return;
        for (Holder& holder : own) {
          if (holder.record().run() == index) PlanNextAttempt(holder);
        }
        if (active.job.runs(index).state() == v1::QUEUED)
          SetWaitingReason(active, index, TryToStart(active, index));
      }
    }
  }

 private:
  // The owner of a slot is a holder's index or one of these. A slot is taken if it is withheld from
  // all runs, or was reserved earlier in this pass.
  static constexpr int kFree = -1;
  static constexpr int kTaken = -2;

  // An attempt that held slots when the pass began.
  struct Holder {
    ActiveJob* active;
    int attempt;
    int ranks;
    bool is_ending;
    // Whether it comes before the run that is being visited, or has the same turn in its job.
    bool is_ahead = false;
    // Whether it is paused to free its team's quota, so that its slots count as free.
    bool yields = false;

    v1::AttemptRecord& record() const { return *active->record.mutable_attempts(attempt); }
  };

  void AddHolder(ActiveJob& active, int index, const WorkerIndex& by_lease) {
    const v1::AttemptRecord& attempt = active.record.attempts(index);
    int ranks = 0;
    for (const v1::AttemptRecord::Part& part : attempt.parts()) {
      ranks += part.ranks_size();
      const auto worker = by_lease.find(part.lease_id());
      if (worker == by_lease.end()) continue;
      for (const v1::Assignment::Rank& rank : part.ranks()) {
        int& owner = owners_[worker->second][rank.slot()];
        if (owner == kFree) owner = static_cast<int>(holders_.size());
      }
    }
    held_[active.job.team()] += ranks;
    holders_.push_back(
        {&active, index, ranks,
         active.stopping() || attempt.has_failure() || !attempt.pause_reason().empty()});
  }

  void MoveAhead(Holder& holder) {
    if (std::exchange(holder.is_ahead, true)) return;
    ahead_[holder.active->job.team()] += holder.ranks;
    refusals_.clear();
  }

  // Returns the workers as they would be without the holders that are `gone`. The next call
  // overwrites the result.
  std::span<const WorkerView> Without(absl::FunctionRef<bool(const Holder&)> gone) {
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      std::vector<int>& free = workers_[worker].free_slots;
      free.clear();
      for (int slot = 0; slot < std::ssize(owners_[worker]); ++slot) {
        const int owner = owners_[worker][slot];
        if (owner == kFree || (owner >= 0 && gone(holders_[owner]))) free.push_back(slot);
      }
    }
    return workers_;
  }

  std::span<const WorkerView> Idle() {
    return Without([](const Holder&) { return false; });
  }

  int QuotaOf(const std::string& team) const {
    const auto found = teams_.find(team);
    return found != teams_.end() && found->second.has_quota() ? found->second.quota() : INT32_MAX;
  }

  // Keeps slots from all later runs, and counts `ranks` more against the team.
  void ReserveSlots(const Placement& placement, const std::string& team, int ranks) {
    for (const auto [worker, slot] : placement.slots) owners_[worker][slot] = kTaken;
    held_[team] += ranks;
    ahead_[team] += ranks;
    refusals_.clear();
  }

  // If an attempt is ending, reserves the slots that its run will want next. If it has shrunk and
  // could grow again, pauses it and reserves the slots of the larger mesh.
  void PlanNextAttempt(Holder& own) {
    const v1::Job& job = own.active->job;
    const v1::Run& run = own.active->RunOf(own.record());
    if (!own.is_ending && !IsShrunk(run)) return;
    const Dispatch next = ChooseLargest(
        run, DemandOf(job, run), QuotaOf(job.team()) - (ahead_[job.team()] - own.ranks),
        Without([&](const Holder& holder) { return !holder.is_ahead || &holder == &own; }));
    const int more = static_cast<int>(next.placement.slots.size()) - own.ranks;
    if (!own.is_ending && more <= 0) return;
    PauseAttempt(*own.active, own.record(), "there are slots to grow to " + MeshText(next.mesh));
    ReserveSlots(next.placement, job.team(), std::max(more, 0));
  }

  // A run starts on the mesh that it asks for, and after an interruption on the largest that fits.
  static Dispatch Choose(const v1::Run& run, const Demand& demand, int most,
                         std::span<const WorkerView> workers) {
    if (run.interruption().empty()) return {run.spec().mesh(), Place(demand, workers)};
    return ChooseLargest(run, demand, most, workers);
  }

  // Starts a queued run, or returns why it waits.
  std::string TryToStart(ActiveJob& active, int index) {
    const std::string team = active.job.team();
    const v1::Run& run = active.job.runs(index);
    const Demand demand = DemandOf(active.job, run);
    const bool is_fresh = run.interruption().empty();
    const int least = is_fresh ? demand.ranks : FewestRanks(run);
    const int room = QuotaOf(team) - ahead_[team];
    if (least > room) {
      return absl::StrCat("needs ", Counted(least, "slot"), "; team ", team, " has a quota of ",
                          QuotaOf(team),
                          least > QuotaOf(team) ? ", which an admin can raise"
                                                : absl::StrCat(", and holds ", ahead_[team]));
    }
    if (const auto known = refusals_.find(demand); is_fresh && known != refusals_.end())
      return known->second;
    const Dispatch best =
        Choose(run, demand, room, Without([](const Holder& holder) { return !holder.is_ahead; }));
    const int ranks = static_cast<int>(best.placement.slots.size());
    if (ranks == 0) {
      std::string reason = Choose(run, demand, room, Idle()).placement.reason;
      if (is_fresh) refusals_[demand] = reason;
      return reason;
    }

    Dispatch dispatch = Choose(run, demand, ranks, Idle());
    if (std::ssize(dispatch.placement.slots) < ranks || held_[team] > QuotaOf(team) - ranks)
      return MakeRoom(active, run, demand, ranks);
    const absl::Status started = start_(active, index, dispatch, workers_);
    if (started.ok()) ReserveSlots(dispatch.placement, team, ranks);
    return std::string(started.message());
  }

  // For a run that would fit without the later attempts, pauses as few of them as it needs.
  // Returns why the run waits meanwhile.
  std::string MakeRoom(const ActiveJob& active, const v1::Run& run, const Demand& demand,
                       int ranks) {
    const std::string& team = active.job.team();
    std::vector<Holder*> later;
    for (Holder& holder : holders_ | std::views::reverse) {
      holder.yields = false;
      if (!holder.is_ahead) later.push_back(&holder);
    }
    std::ranges::stable_partition(later, &Holder::is_ending);

    const auto pause = [&](Holder& holder) {
      holder.is_ending = true;
      if (holder.active == &active)
        return StepAside(*holder.active, holder.record(), "it is the turn of " + run.name());
      const int gap = active.job.spec().priority() - holder.active->job.spec().priority();
      const bool is_known = holder.active->job.team() == team;
      PauseAttempt(
          *holder.active, holder.record(),
          absl::StrCat("it makes room for ", is_known ? active.job.id() : "another team's job",
                       ", which has ", gap > 0 ? "a higher priority" : "waited longer"));
    };
    int excess = held_[team] - (QuotaOf(team) - ranks);
    for (Holder* holder : later) {
      if (excess <= 0 || holder->active->job.team() != team) continue;
      excess -= holder->ranks;
      holder->yields = true;
      pause(*holder);
    }

    // Pausing more attempts can only help, so a binary search finds the fewest that suffice.
    const auto place_without = [&](size_t count) {
      std::vector<bool> goes(holders_.size());
      for (const Holder* holder : std::span(later).first(count))
        goes[holder - holders_.data()] = true;
      const auto workers = Without(
          [&](const Holder& holder) { return holder.yields || goes[&holder - holders_.data()]; });
      return Choose(run, demand, ranks, workers).placement;
    };
    const auto counts = std::views::iota(size_t{0}, later.size());
    const auto enough = std::ranges::partition_point(
        counts, [&](size_t count) { return std::ssize(place_without(count).slots) < ranks; });
    const Placement placement = place_without(enough - counts.begin());
    for (const auto [worker, slot] : placement.slots) {
      if (owners_[worker][slot] >= 0) pause(holders_[owners_[worker][slot]]);
    }
    ReserveSlots(placement, team, ranks);
    return "its slots are being cleared, as the runs on them save and step aside";
  }

  std::vector<WorkerView> workers_;
  const std::map<std::string, v1::Team>& teams_;
  const AttemptStarter start_;
  std::vector<Holder> holders_;           // In the jobs' order.
  size_t passed_ = 0;                     // How many holders belong to the jobs that were visited.
  std::vector<std::vector<int>> owners_;  // By worker and slot.
  // By team, the slots of all its attempts, and of those that are ahead. Both include the slots
  // that were reserved in this pass.
  std::map<std::string, int> held_;
  std::map<std::string, int> ahead_;
  // Why each demand could not be placed. It spares a long queue of similar jobs the same search.
  std::map<Demand, std::string> refusals_;
};

}  // namespace

bool WantsSlots(const std::list<ActiveJob>& jobs) {
  return std::ranges::any_of(jobs, [](const ActiveJob& active) {
    return std::ranges::any_of(active.job.runs(), [](const v1::Run& run) {
      return run.state() == v1::QUEUED || IsShrunk(run);
    });
  });
}

void Schedule(std::list<ActiveJob>& jobs, std::vector<WorkerView> workers,
              const std::map<std::string, v1::Team>& teams, AttemptStarter start) {
  Scheduler scheduler(jobs, std::move(workers), teams, start);
  for (ActiveJob& active : jobs) scheduler.Visit(active);
}

}  // namespace lockstep
