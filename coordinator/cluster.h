#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/digest_store.h"
#include "coordinator/job_store.h"
#include "coordinator/placement.h"
#include "coordinator/rendezvous.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// The unfinished jobs, the connected workers and the attempts that join them. Thread-safe.
//
// A slot is free only when its worker has reported the attempt released or has left, and a job
// reaches a final state only when it has no attempt. The errors are those of the RPCs.
class Cluster {
 public:
  // The arguments must outlive the cluster.
  Cluster(JobStore& store, const DigestStore& files, Rendezvous& rendezvous)
      : store_(store), files_(files), rendezvous_(rendezvous) {}

  // Call first. Queued jobs wait on; those that had started, or whose worker is fixed, fail.
  absl::Status Recover();

  absl::StatusOr<v1::Job> CreateJob(const v1::CreateJobRequest& request);
  absl::StatusOr<v1::Job> GetJob(const std::string& id);
  absl::StatusOr<v1::Job> CancelJob(const std::string& id);
  absl::Status DeleteJob(const std::string& id);
  // By name.
  std::vector<v1::Worker> Workers();

  // Returns the lease's id.
  absl::StatusOr<std::string> Join(const v1::Worker& worker, absl::Time now);
  absl::Status Heartbeat(const std::string& lease, absl::Time now);
  // Fails the worker's attempts. `how` completes "the worker ...".
  void Leave(const std::string& lease, std::string_view how);
  void ExpireLeases(absl::Time now);
  absl::StatusOr<v1::RegisterResponse> Assignments(const std::string& lease);
  absl::Status Report(const v1::ReportAttemptRequest& request);

  // Waits until something has changed since a call returned `seen`, which starts at 0.
  uint64_t AwaitChange(uint64_t seen, absl::Duration timeout);

 private:
  struct ActiveJob {
    v1::Job job;
    bool cancelled = false;
    int attempts = 0;

    bool stopping() const { return cancelled || !job.error().empty(); }
    // Keeps the first cause.
    void Fail(int run, std::string_view cause);
  };

  struct Member {
    v1::Worker worker;
    absl::Time heard;
    std::map<std::string, v1::Assignment> assignments;  // By attempt.

    std::vector<int> FreeSlots() const;
  };

  struct Attempt {
    ActiveJob* owner;
    int run;
    int unreleased_workers;
    v1::Checkpoint checkpoint;
  };

  ActiveJob* FindJob(const std::string& id);
  absl::StatusOr<Member*> FindMember(const std::string& lease);
  void Remove(const std::string& lease, std::string_view how);
  void Release(Member& member, const std::string& attempt_id);

  // Finishes the jobs that are done, places the runs that fit, and wakes those who wait.
  void Advance();
  // Says whether the job changed.
  bool PlaceRuns(ActiveJob& active);
  void StartAttempt(ActiveJob& active, int index, const Placement& placement,
                    const std::vector<Member*>& members);
  void Announce();

  JobStore& store_;
  const DigestStore& files_;
  Rendezvous& rendezvous_;

  absl::Mutex mutex_;
  absl::CondVar changed_;
  uint64_t version_ = 1;
  std::list<ActiveJob> jobs_;              // In the order of submission.
  std::map<std::string, Member> members_;  // By lease.
  std::map<std::string, Attempt> attempts_;
};

}  // namespace lockstep
