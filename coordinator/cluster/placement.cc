#include "coordinator/cluster/placement.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/text.h"
#include "coordinator/cluster/older_workers.h"

namespace lockstep {
namespace {

// Workers that compute the same bits and can reach one another. A run stays within one pool.
struct Pool {
  std::vector<size_t> members;
  int slots = 0;
  int free = 0;
  // The same two counts, without the slots that do not make up a whole block on their worker.
  int whole_slots = 0;
  int whole_free = 0;
};

// The slots that the allowed workers offer for a demand.
struct Supply {
  v1::Device device;
  // The key is the numerics identity, and whether the workers have a loopback address.
  std::map<std::pair<std::string_view, bool>, Pool> pools = {};
  // All slots of that device, whatever their numerics.
  int slots = 0;
  // Those of them that are cordoned, drained or in quarantine.
  int withheld_slots = 0;
  // Whether a worker was left out as it is of release 0.2.
  bool has_older_workers = false;
};

bool IsLoopback(const std::string& address) {
  return absl::StartsWith(address, "127.") || address == "::1";
}

bool IsAllowed(const Demand& demand, const v1::Worker& worker) {
  return (demand.workers.empty() || demand.workers.contains(worker.name())) &&
         !(demand.needs_later_release && IsOfRelease02(worker)) &&
         std::ranges::all_of(demand.data_roots, [&](const std::string& root) {
           return std::ranges::count(worker.data_roots(), root) > 0;
         });
}

bool HasNumerics(const Demand& demand, const v1::Worker& worker) {
  return (demand.numerics.empty() || worker.numerics() == demand.numerics) &&
         (demand.portable_numerics.empty() ||
          worker.portable_numerics() == demand.portable_numerics) &&
         !(demand.needs_portable && worker.portable_numerics().empty());
}

// Returns the identity to which the job's attempts so far have bound the run, or "" if none.
const std::string& BoundNumerics(const Demand& demand) {
  return demand.numerics.empty() ? demand.portable_numerics : demand.numerics;
}

// Returns how many of a worker's `slots` the run can use.
int Usable(const Demand& demand, size_t slots, int block) {
  const int most = demand.has_one_rank_a_worker ? 1 : INT32_MAX;
  return std::min(static_cast<int>(slots), most) / block * block;
}

// Places the ranks in a pool that has room for them.
Placement Fill(Pool pool, const Demand& demand, int block, std::span<const WorkerView> workers) {
  const auto free = [&](size_t worker) {
    return Usable(demand, workers[worker].free_slots.size(), block);
  };
  std::ranges::stable_sort(pool.members, {}, [&](size_t worker) {
    return free(worker) >= demand.ranks ? std::pair(0, free(worker)) : std::pair(1, -free(worker));
  });
  Placement placement;
  for (const size_t worker : pool.members) {
    for (const int slot : std::span(workers[worker].free_slots).first(free(worker))) {
      if (std::ssize(placement.slots) < demand.ranks) placement.slots.push_back({worker, slot});
    }
  }
  placement.splits_blocks = block != demand.block;
  return placement;
}

Supply SupplyFor(const Demand& demand, std::span<const WorkerView> workers) {
  v1::Device device = demand.device;
  if (device == v1::DEVICE_UNSPECIFIED) {
    const bool has_gpu = std::ranges::any_of(workers, [&](const WorkerView& view) {
      return view.worker.device() == v1::CUDA && IsAllowed(demand, view.worker);
    });
    device = has_gpu ? v1::CUDA : v1::CPU;
  }

  Supply supply = {device};
  for (size_t i = 0; i < workers.size(); ++i) {
    const v1::Worker& worker = workers[i].worker;
    supply.has_older_workers |= demand.needs_later_release && IsOfRelease02(worker);
    if (worker.device() != device || !IsAllowed(demand, worker)) continue;
    supply.slots += Usable(demand, worker.slots(), 1);
    supply.withheld_slots +=
        worker.draining() || worker.cordoned() ? worker.slots() : worker.quarantined_slots_size();
    if (!HasNumerics(demand, worker)) continue;
    const bool is_portable = demand.is_portable && !worker.portable_numerics().empty();
    Pool& pool = supply.pools[{is_portable ? worker.portable_numerics() : worker.numerics(),
                               IsLoopback(worker.address())}];
    pool.members.push_back(i);
    pool.slots += Usable(demand, worker.slots(), 1);
    pool.free += Usable(demand, workers[i].free_slots.size(), 1);
    pool.whole_slots += Usable(demand, worker.slots(), demand.block);
    pool.whole_free += Usable(demand, workers[i].free_slots.size(), demand.block);
  }
  return supply;
}

// Says why no pool could meet the demand, even if it were idle.
std::string WhyNever(const Demand& demand, const Supply& supply) {
  const std::string with_roots =
      demand.data_roots.empty()
          ? ""
          : " with the data root " + absl::StrJoin(demand.data_roots, " and ");
  std::string need = absl::StrCat(
      "the job needs ", Counted(demand.largest_ranks, v1::Device_Name(supply.device) + " slot"),
      "; the connected workers", with_roots, " have ", supply.slots);
  if (supply.slots < demand.largest_ranks)
    return supply.has_older_workers ? need + ", and those of release 0.2 cannot run it" : need;
  if (!BoundNumerics(demand).empty() && supply.pools.empty()) {
    return absl::StrCat("no worker has the job's numerics (", BoundNumerics(demand),
                        "); connect one, or cancel it and resume with --allow-other-numerics");
  }
  if (supply.pools.empty()) return "no worker has portable arithmetic; upgrade the workers";
  return need +
         ", but their numerics differ, or only some have a loopback address "
         "(see `lockstep workers` and lockstep-worker's --address)";
}

}  // namespace

int Capacity(const Demand& demand, std::span<const WorkerView> workers) {
  int most = 0;
  for (const auto& [key, pool] : SupplyFor(demand, workers).pools) most = std::max(most, pool.free);
  return most;
}

Placement Place(const Demand& demand, std::span<const WorkerView> workers) {
  Supply supply = SupplyFor(demand, workers);
  // Once the job's numerics are fixed, the size of its other runs does not matter here.
  const bool is_bound = !(demand.is_portable ? BoundNumerics(demand) : demand.numerics).empty();
  const int least = is_bound ? demand.ranks : demand.largest_ranks;
  const auto is_too_small = [&](const auto& entry) { return entry.second.slots < least; };
  if (std::ranges::all_of(supply.pools, is_too_small)) return {{}, WhyNever(demand, supply)};
  std::erase_if(supply.pools, is_too_small);

  const bool keeps_blocks = std::ranges::any_of(
      supply.pools, [&](const auto& entry) { return entry.second.whole_slots >= demand.ranks; });
  const int block = keeps_blocks ? demand.block : 1;
  int most_free = 0;
  for (const auto& [key, pool] : supply.pools) {
    const int free = keeps_blocks ? pool.whole_free : pool.free;
    if (free >= demand.ranks) return Fill(pool, demand, block, workers);
    most_free = std::max(most_free, free);
  }
  std::string reason = "needs " + Counted(demand.ranks, v1::Device_Name(supply.device) + " slot");
  if (block > 1) absl::StrAppend(&reason, ", ", block, " to a worker for its tensor axis");
  absl::StrAppend(&reason, "; free now: ", most_free);
  if (supply.withheld_slots > 0)
    absl::StrAppend(&reason, "; cordoned, drained or in quarantine: ", supply.withheld_slots);
  return {{}, reason};
}

}  // namespace lockstep
