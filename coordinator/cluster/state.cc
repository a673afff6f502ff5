#include "coordinator/cluster/state.h"

#include <algorithm>

#include "coordinator/cluster/quarantine.h"

namespace lockstep {

bool ClusterState::IsDraining(const Lease& lease) const {
  const v1::WorkerRecord* record = workers.Find(lease.worker.name());
  return lease.leaving || (record != nullptr && record->drained());
}

v1::Worker ClusterState::DescribeWorker(const Lease& lease) const {
  v1::Worker worker = lease.worker;
  const v1::WorkerRecord* stored = workers.Find(worker.name());
  const v1::WorkerRecord& record =
      stored != nullptr ? *stored : v1::WorkerRecord::default_instance();
  worker.set_draining(IsDraining(lease));
  worker.set_cordoned(record.cordoned());
  const std::vector<int> slots = QuarantinedSlots(record, worker.slots(), now.date);
  worker.mutable_quarantined_slots()->Assign(slots.begin(), slots.end());
  return worker;
}

std::vector<WorkerView> ClusterState::ConnectedWorkers() const {
  std::vector<WorkerView> views;
  views.reserve(leases.by_name().size());
  for (const auto& [name, lease] : leases.by_name()) {
    if (!lease.has_stream() || lease.removed) continue;
    WorkerView& view = views.emplace_back(WorkerView{DescribeWorker(lease), {}, lease.id});
    if (view.worker.draining() || view.worker.cordoned()) continue;
    view.free_slots.reserve(view.worker.slots());
    for (int slot = 0; slot < view.worker.slots(); ++slot) {
      if (std::ranges::count(view.worker.quarantined_slots(), slot) == 0)
        view.free_slots.push_back(slot);
    }
  }
  return views;
}

}  // namespace lockstep
