#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster/attempts.h"
#include "coordinator/cluster/state.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// The part of a Cluster that answers workers. The methods return the errors that the WorkerService
// documents. Aborted always means that the lease, or the worker's part of the attempt, has ended.
class WorkerRequests {
 public:
  explicit WorkerRequests(ClusterState& state) : state_(state) {}

  // Opens a worker's stream. It gets a new lease, or keeps the one that the request names.
  absl::StatusOr<WorkerStream> Register(const v1::RegisterRequest& request);
  // Returns the whole state that is wanted of a worker, which is what its stream sends.
  absl::StatusOr<v1::RegisterResponse> Assignments(const WorkerStream& stream);
  absl::Status Heartbeat(const v1::HeartbeatRequest& request);
  // Ends the lease of a stream that has closed, unless a newer stream has taken it over.
  void Disconnect(const WorkerStream& stream);

  // Takes a report once, however often it arrives. A gap in the sequence aborts the attempt. It
  // lets go of the cluster's lock while it stores the report, and calls for one job must not
  // overlap.
  absl::Status Report(const v1::ReportAttemptRequest& request);

  struct AttemptFacts {
    std::string job_id;
    // The run and the step of the checkpoint from which the attempt starts. For a probe, that is
    // another run's.
    int run;
    int start_step;
  };

  // Returns Aborted unless the holder of the lease has a live part of the attempt.
  absl::StatusOr<AttemptFacts> FindAttempt(const std::string& lease_id,
                                           const std::string& attempt_id);

  absl::Status DeclareRootFiles(const v1::DeclareRootFilesRequest& request);

 private:
  absl::StatusOr<Lease*> GrantLease(const v1::Worker& worker);
  absl::StatusOr<LivePart> FindPart(const std::string& lease_id, const std::string& attempt_id);
  absl::Status StoreReport(const v1::ReportAttemptRequest& request);

  ClusterState& state_;
};

}  // namespace lockstep
