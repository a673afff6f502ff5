#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "coordinator/cluster/dispatch.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/cluster/lease_table.h"
#include "coordinator/store/job_store.h"
#include "coordinator/store/team_store.h"

namespace lockstep {

// Every decision about the unfinished jobs, the workers and the attempts that join them. It has no
// thread, lock or clock of its own, so a simulation can drive it. The errors are those of the RPCs.
//
// An attempt is stored before any worker hears of it. It holds its slots until each of its workers
// has reported it released or has lost its lease. A job is final only when it has no attempt.
class Cluster {
 public:
  struct Options {
    absl::Duration lease;
    // Whether workers can outlive the coordinator, so that it should wait for them as it starts.
    bool adopts = true;
  };

  struct Time {
    absl::Time steady;  // For leases.
    absl::Time date;    // For what is stored.
  };

  // One stream of a worker's.
  struct Session {
    std::string lease;
    int64_t stream = 0;
  };

  // `store` and `premises` must outlive the cluster.
  Cluster(JobStore& store, Premises& premises, Options options, Time now)
      : store_(store),
        premises_(premises),
        options_(options),
        now_(now),
        roster_(store.shared()),
        teams_(store.shared()) {}

  // Call first. Takes up the stored jobs, and gives their workers a lease's time to come back.
  absl::Status Recover();
  // Call before each of the others.
  void SetTime(Time now);
  // Call several times in each lease. Ends the leases that have run out.
  void Tick();
  // The ids of the jobs, and the names of the workers whose assignments, may have changed since the
  // last call.
  std::set<std::string> TakeNews() { return std::exchange(news_, {}); }
  // The unfinished ones, in the order in which they get slots.
  const std::list<ActiveJob>& jobs() const { return jobs_; }
  // One of those, or null.
  ActiveJob* FindJob(const std::string& id);
  // The leases that ran out, since the start.
  int64_t leases_lost() const { return leases_lost_; }

  absl::StatusOr<v1::Job> CreateJob(const v1::CreateJobRequest& request,
                                    const std::string& submitter = "");
  absl::StatusOr<v1::Job> ResumeJob(const v1::ResumeJobRequest& request);
  absl::StatusOr<v1::Job> GetJob(const std::string& id);
  absl::StatusOr<v1::Job> CancelJob(const std::string& id);
  // FailedPrecondition unless it had ended by then.
  absl::Status DeleteJob(const std::string& id, absl::Time ended_by = absl::InfiniteFuture());

  // By name, those that have settings or hold slots.
  std::vector<v1::Team> ListTeams() const;
  v1::Team GetTeam(const std::string& name) const { return teams_.Named(name); }
  absl::Status SetTeam(const v1::Team& team);

  // By name.
  std::vector<v1::Worker> Workers();
  absl::StatusOr<v1::Worker> DrainWorker(const std::string& name);
  absl::StatusOr<v1::Worker> CordonWorker(const std::string& name);
  absl::StatusOr<v1::Worker> UncordonWorker(const std::string& name);
  absl::Status RemoveWorker(const std::string& name);
  bool IsConnected(const std::string& name);

  absl::StatusOr<Session> Join(const v1::RegisterRequest& request);
  absl::Status Heartbeat(const v1::HeartbeatRequest& request);
  // Ends the lease, unless a newer stream has taken it over.
  void Disconnect(const Session& session);
  absl::StatusOr<v1::RegisterResponse> Assignments(const Session& session);
  absl::Status Report(const v1::ReportAttemptRequest& request);
  // Aborted unless the worker has a part in the attempt.
  absl::Status CheckAttempt(const std::string& lease, const std::string& attempt_id);
  absl::StatusOr<JobStore::SavedCheckpoint> RestorePoint(const v1::GetRestorePointRequest& request);

 private:
  // A worker's part in an attempt, until it is released. Ending an attempt invalidates those of it.
  struct Duty {
    ActiveJob& active;
    v1::AttemptRecord& attempt;
    v1::AttemptRecord::Part& part;
  };

  int64_t NextTurn() const;
  void Enqueue(ActiveJob active);
  // Drops the job from memory, if it is there.
  void Dequeue(const std::string& id);
  std::vector<Duty> DutiesOf(const std::string& lease);
  absl::StatusOr<Duty> FindDuty(const std::string& lease, const std::string& attempt_id);
  // Checks the worker to which a job is confined, if it is.
  absl::Status CheckConfinement(const v1::Job& job);
  absl::StatusOr<v1::Worker> ChangeWorker(const std::string& name,
                                          absl::Status (Roster::*change)(const std::string&));

  void Excuse(Roster::Member& member) const;
  void Adopt(ActiveJob& active, v1::AttemptRecord& attempt);
  // Notes the job with each of the attempt's workers.
  void Engage(const ActiveJob& active, const v1::AttemptRecord& attempt);
  // `how` completes "the worker ...".
  void Dismiss(const Roster::Member& member, std::string_view how);
  void Blame(const Duty& duty, v1::Failure failure);
  absl::Status Take(const Duty& duty, const v1::Report& report);

  // Ends the attempts and jobs that are done, moves and places runs, and stores what has changed.
  void Advance();
  void EndAttempt(ActiveJob& active, v1::AttemptRecord attempt);
  void SeekVerdicts(ActiveJob& active);
  void JudgeSlots(ActiveJob& active, const v1::AttemptRecord& attempt, bool succeeded);
  void FailIfStranded(ActiveJob& active);
  // The connected workers, with the slots that may get a rank, busy or not.
  std::vector<WorkerView> Views();
  void PlaceRuns();
  absl::Status StartAttempt(ActiveJob& active, int index, const Dispatch& dispatch,
                            std::span<const WorkerView> views);
  void LeaveDrainingWorkers();

  JobStore& store_;
  Premises& premises_;
  const Options options_;
  Time now_;
  // Until then, workers may still be on their way back after a restart.
  absl::Time grace_end_ = absl::InfinitePast();
  std::set<std::string> news_;
  int64_t leases_lost_ = 0;
  int64_t streams_ = 0;
  Roster roster_;
  Teams teams_;
  std::list<ActiveJob> jobs_;
  absl::flat_hash_map<std::string, ActiveJob*> jobs_by_id_;
  // For each attempt whose ranks are being killed, since when.
  std::map<std::string, absl::Time> dying_;
};

}  // namespace lockstep
