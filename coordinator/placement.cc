#include "coordinator/placement.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// Workers that compute the same bits and can reach one another.
struct Pool {
  std::vector<size_t> members;
  int slots = 0;
  int free = 0;
};

bool IsLoopback(const std::string& address) {
  return absl::StartsWith(address, "127.") || address == "::1";
}

Placement Fill(Pool pool, int ranks, std::span<const WorkerView> workers) {
  const auto free = [&](size_t worker) { return std::ssize(workers[worker].free_slots); };
  std::ranges::stable_sort(pool.members, {}, [&](size_t worker) {
    return free(worker) >= ranks ? std::pair(0, free(worker)) : std::pair(1, -free(worker));
  });
  Placement placement;
  for (const size_t worker : pool.members) {
    for (const int slot : workers[worker].free_slots) {
      if (std::ssize(placement.slots) < ranks) placement.slots.push_back({worker, slot});
    }
  }
  return placement;
}

// What the workers have for a demand.
struct Supply {
  v1::Device device;
  std::map<std::pair<std::string, bool>, Pool> pools = {};
  // Of that device, whatever their numerics.
  int slots = 0;
  int withheld_slots = 0;
};

Supply SupplyFor(const Demand& demand, std::span<const WorkerView> workers) {
  const auto allowed = [&](const WorkerView& view) {
    return demand.worker.empty() || view.worker.name() == demand.worker;
  };
  v1::Device device = demand.device;
  if (device == v1::DEVICE_UNSPECIFIED) {
    const bool has_gpu = std::ranges::any_of(workers, [&](const WorkerView& view) {
      return allowed(view) && view.worker.device() == v1::CUDA;
    });
    device = has_gpu ? v1::CUDA : v1::CPU;
  }

  Supply supply = {device};
  for (size_t i = 0; i < workers.size(); ++i) {
    const v1::Worker& worker = workers[i].worker;
    if (!allowed(workers[i]) || worker.device() != device) continue;
    supply.slots += worker.slots();
    supply.withheld_slots += worker.draining() ? worker.slots() : worker.quarantined_slots_size();
    if (!demand.numerics.empty() && worker.numerics() != demand.numerics) continue;
    Pool& pool = supply.pools[{worker.numerics(), IsLoopback(worker.address())}];
    pool.members.push_back(i);
    pool.slots += worker.slots();
    pool.free += static_cast<int>(workers[i].free_slots.size());
  }

  return supply;
}

}  // namespace

int Capacity(const Demand& demand, std::span<const WorkerView> workers) {
  int most = 0;
  for (const auto& [key, pool] : SupplyFor(demand, workers).pools) most = std::max(most, pool.free);
  return most;
}

Placement Place(const Demand& demand, std::span<const WorkerView> workers) {
  const auto [device, pools, all_slots, withheld] = SupplyFor(demand, workers);
  int most_free = -1;
  for (const auto& [key, pool] : pools) {
    // Once the numerics are fixed, the other runs no longer bear on the choice.
    if (pool.slots < (demand.numerics.empty() ? demand.largest_ranks : demand.ranks)) continue;
    if (pool.free >= demand.ranks) return Fill(pool, demand.ranks, workers);
    most_free = std::max(most_free, pool.free);
  }

  const std::string kind = v1::Device_Name(device);
  if (most_free >= 0) {
    return {
        {},
        absl::StrCat("needs ", demand.ranks, " ", kind, " slots; free now: ", most_free,
                     withheld > 0 ? absl::StrCat("; drained or in quarantine: ", withheld) : "")};
  }
  const std::string need = absl::StrCat("the job needs ", demand.largest_ranks, " ", kind,
                                        " slots; the connected workers have ", all_slots);
  if (all_slots < demand.largest_ranks) return {{}, need};
  return {{},
          absl::StrCat(need,
                       ", but their numerics differ, or only some have a loopback address "
                       "(see `lockstep workers` and lockstep-worker's --address)")};
}

}  // namespace lockstep
