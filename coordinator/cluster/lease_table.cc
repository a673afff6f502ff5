#include "coordinator/cluster/lease_table.h"

#include "absl/strings/str_cat.h"
#include "common/net/lease.h"
#include "common/status.h"

namespace lockstep {

absl::Status LeaseTable::CheckNameIsFree(const std::string& name, absl::Time now) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end() || !found->second.has_stream()) return absl::OkStatus();
  // The holder may be the same worker before it crashed, whose lease has yet to run out. A new
  // worker does not know the lease's duration, and puts up with AlreadyExists for the default one.
  if (now - found->second.last_heard > kDefaultLease / 2) {
    return absl::UnavailableError(
        "a worker of that name has fallen silent, and still has its lease");
  }
  return absl::AlreadyExistsError(
      absl::StrCat("a worker named ", name, " is connected already; give this one another --name"));
}

Lease& LeaseTable::Grant(const std::string& id, const v1::Worker& worker, absl::Time now) {
  Lease& lease = by_name_[worker.name()] = {.id = id, .worker = worker, .last_heard = now};
  by_id_[id] = &lease;
  return lease;
}

Lease& LeaseTable::Restore(const std::string& id, const v1::Worker& worker, absl::Time now) {
  Lease& lease = Grant(id, worker, now);
  Excuse(lease, now);
  return lease;
}

WorkerStream LeaseTable::Connect(Lease& lease, absl::Time now) {
  lease.last_heard = now;
  lease.stream = ++last_stream_;
  return {lease.id, lease.stream};
}

absl::StatusOr<Lease*> LeaseTable::Renew(const std::string& id, absl::Time now) {
  ASSIGN_OR_RETURN(Lease * lease, Find(id));
  lease->last_heard = now;
  return lease;
}

void LeaseTable::ExcuseAll(absl::Time now) {
  for (auto& [name, lease] : by_name_) Excuse(lease, now);
}

void LeaseTable::Excuse(Lease& lease, absl::Time now) const {
  lease.last_heard = now;
  lease.excused_until = now + 1.5 * duration_;
}

std::vector<Lease*> LeaseTable::Expired(absl::Time now) {
  std::vector<Lease*> expired;
  for (auto& [name, lease] : by_name_) {
    if (now - lease.last_heard > duration_) expired.push_back(&lease);
  }
  return expired;
}

void LeaseTable::End(const Lease& lease) {
  by_id_.erase(lease.id);
  by_name_.erase(by_name_.find(lease.worker.name()));
}

absl::StatusOr<Lease*> LeaseTable::Find(const std::string& id) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return absl::AbortedError("the worker's lease has ended");
  return found->second;
}

absl::StatusOr<Lease*> LeaseTable::FindByStream(const WorkerStream& stream) {
  ASSIGN_OR_RETURN(Lease * lease, Find(stream.lease_id));
  if (lease->stream != stream.number) return absl::CancelledError("a newer stream has the lease");
  return lease;
}

Lease* LeaseTable::FindByName(const std::string& name) {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &found->second;
}

}  // namespace lockstep
