#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster/forks.h"
#include "coordinator/cluster/state.h"

namespace lockstep {

// The part of a Cluster that answers clients' requests about jobs. The methods return the errors
// that the JobService documents. They do not check who is asking.
class JobRequests {
 public:
  explicit JobRequests(ClusterState& state) : state_(state) {}

  // `submitter` is the name of the caller's token. Repeating a request that has a request id
  // returns the job that it made. `input_names` are the inputs' names in the InputStore, from which
  // the caller must keep them from being removed.
  absl::StatusOr<v1::Job> Create(const v1::CreateJobRequest& request,
                                 const std::string& submitter = "",
                                 std::span<const std::string> input_names = {});
  // Queues a fork under the request key `key`, which must be new. The caller must keep its inputs
  // and its checkpoint from being removed.
  absl::StatusOr<v1::Job> CreateFork(const Fork& fork, const std::string& key,
                                     const std::string& submitter = "",
                                     std::span<const std::string> input_names = {});

  // Queues a finished job again. Repeating the last request that has a request id is harmless.
  absl::StatusOr<v1::Job> Resume(const v1::ResumeJobRequest& request);
  // Returns any job, finished or not, with its probes among its runs.
  absl::StatusOr<v1::Job> Get(const std::string& id);
  // The job stays unfinished until its ranks are gone.
  absl::StatusOr<v1::Job> Cancel(const std::string& id);
  // Returns FailedPrecondition unless the job had ended by `ended_by`. The job's rows and files
  // stay until they are purged.
  absl::Status Delete(const std::string& id, absl::Time ended_by = absl::InfiniteFuture());

 private:
  // Checks that a new job can be queued, and gives it an id and its turn.
  absl::StatusOr<ActiveJob> Activate(v1::Job job, const std::string& submitter);
  // If the job is confined to one worker, checks that this worker can run it.
  absl::Status CheckConfinement(const v1::Job& job);
  absl::Status CheckBacklog(const std::string& team) const;
  void Enqueue(ActiveJob active);
  void Dequeue(const std::string& id);

  ClusterState& state_;
};

}  // namespace lockstep
