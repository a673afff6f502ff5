#include "coordinator/cluster/job_queue.h"

#include <algorithm>

namespace lockstep {

bool IsAhead(const ActiveJob& a, const ActiveJob& b) {
  return std::pair(-a.job.spec().priority(), a.record.turn()) <
         std::pair(-b.job.spec().priority(), b.record.turn());
}

ActiveJob* JobQueue::Find(const std::string& id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

int64_t JobQueue::NextTurn() const {
  int64_t last = 0;
  for (const ActiveJob& active : jobs_) last = std::max(last, active.record.turn());
  return last + 1;
}

void JobQueue::Assign(std::vector<ActiveJob> jobs) {
  jobs_.assign(std::make_move_iterator(jobs.begin()), std::make_move_iterator(jobs.end()));
  jobs_.sort(IsAhead);
  by_id_.clear();
  for (ActiveJob& active : jobs_) by_id_[active.job.id()] = &active;
}

ActiveJob& JobQueue::Insert(ActiveJob active) {
  const auto place = std::ranges::upper_bound(jobs_, active, IsAhead);
  ActiveJob& queued = *jobs_.insert(place, std::move(active));
  by_id_[queued.job.id()] = &queued;
  return queued;
}

void JobQueue::Remove(const std::string& id) {
  if (const ActiveJob* known = Find(id))
    RemoveIf([known](const ActiveJob& active) { return &active == known; });
}

void JobQueue::RemoveIf(absl::FunctionRef<bool(const ActiveJob&)> should_remove) {
  jobs_.remove_if([&](const ActiveJob& active) {
    if (!should_remove(active)) return false;
    by_id_.erase(active.job.id());
    return true;
  });
}

}  // namespace lockstep
