#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// A worker's right to run ranks, which lasts for as long as its heartbeats arrive.
struct Lease {
  std::string id;
  // The worker as it described itself when it registered.
  v1::Worker worker;
  absl::Time last_heard;
  // The number of the Register stream that holds the lease, or 0 if no stream has taken it yet.
  int64_t stream = 0;
  // The worker has asked to shut down, and waits for its runs to move.
  bool leaving = false;
  // An admin has removed the worker. It is told to exit, and is not listed.
  bool removed = false;
  // Until this time, the loss of the worker is put down to the coordinator's own absence.
  absl::Time excused_until = absl::InfinitePast();
  // The ids of all jobs that have ranks on the worker, and perhaps of some that had.
  std::set<std::string> jobs = {};

  bool has_stream() const { return stream != 0; }
};

// Identifies one Register stream. A worker that reconnects keeps its lease on a new stream.
struct WorkerStream {
  std::string lease_id;
  int64_t number = 0;
};

// The leases of all workers, at most one for each name. It lives in memory, reads no clock, and is
// not thread-safe. Times are on a steady clock. Pointers to a lease are valid until it is ended.
class LeaseTable {
 public:
  // A lease expires after `duration` without a heartbeat.
  explicit LeaseTable(absl::Duration duration) : duration_(duration) {}

  // Returns an error if a connected worker has this name: Unavailable if that worker has fallen
  // silent, so that waiting may help, and otherwise AlreadyExists.
  absl::Status CheckNameIsFree(const std::string& name, absl::Time now) const;
  // Adds a lease without a stream. No lease may have this id or this worker's name.
  Lease& Grant(const std::string& id, const v1::Worker& worker, absl::Time now);
  // Like Grant, for a lease from before the coordinator's restart. Its worker is excused.
  Lease& Restore(const std::string& id, const v1::Worker& worker, absl::Time now);
  // Renews a lease and gives it to a new stream, which supersedes any earlier one.
  WorkerStream Connect(Lease& lease, absl::Time now);
  // Takes a heartbeat. Returns Aborted if the lease has ended.
  absl::StatusOr<Lease*> Renew(const std::string& id, absl::Time now);
  // For a coordinator that was held up and could hear no heartbeats: renews all leases, and excuses
  // their workers for one and a half times the lease's duration.
  void ExcuseAll(absl::Time now);
  // Returns the leases that have run out. They stay in the table until they are ended.
  std::vector<Lease*> Expired(absl::Time now);
  void End(const Lease& lease);

  // Returns Aborted if the lease has ended.
  absl::StatusOr<Lease*> Find(const std::string& id);
  // Like Find, but returns Cancelled if a newer stream holds the lease.
  absl::StatusOr<Lease*> FindByStream(const WorkerStream& stream);
  // Returns null if no worker of this name has a lease.
  Lease* FindByName(const std::string& name);
  // The lease must exist.
  Lease& At(const std::string& id) { return *by_id_.at(id); }
  const std::map<std::string, Lease>& by_name() const { return by_name_; }

 private:
  void Excuse(Lease& lease, absl::Time now) const;

  const absl::Duration duration_;
  std::map<std::string, Lease> by_name_;
  absl::flat_hash_map<std::string, Lease*> by_id_;
  int64_t last_stream_ = 0;
};

}  // namespace lockstep
