#include "coordinator/job_service.h"

#include "absl/strings/numbers.h"
#include "common/job_state.h"
#include "common/rpc.h"
#include "common/status.h"
#include "coordinator/inquiry.h"
#include "google/protobuf/util/message_differencer.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep {
namespace {

template <typename Request>
absl::StatusOr<int> PageSize(const Request& request, int most) {
  if (request.page_size() < 0) return BadInput("page_size is negative");
  return request.page_size() == 0 ? most : std::min(request.page_size(), most);
}

// Fills `items` and the response's token from the page that `list(cursor, limit)` returns, and
// gives the cursor after that page.
template <typename Request, typename Response, typename Items, typename List>
absl::StatusOr<int64_t> ServePage(const Request& request, int most, Response& response,
                                  Items& items, List list) {
  ASSIGN_OR_RETURN(const int limit, PageSize(request, most));
  int64_t cursor = 0;
  if (!request.page_token().empty() && !absl::SimpleAtoi(request.page_token(), &cursor)) {
    return BadInput("page_token is not one that this method returned");
  }
  ASSIGN_OR_RETURN(const auto page, list(cursor, limit));
  items.Assign(page.items.begin(), page.items.end());
  if (page.more) response.set_next_page_token(absl::StrCat(page.cursor));
  return page.cursor;
}

grpc::Status ReplyWithJob(absl::StatusOr<v1::Job> found, v1::Job* job) {
  if (!found.ok()) return ToRpc(found.status());
  *job = Published(*std::move(found));
  return grpc::Status::OK;
}

class JobService final : public v1::JobService::Service {
 public:
  JobService(SharedCluster& cluster, JobStore& store, const Storage& storage)
      : cluster_(cluster), store_(store), storage_(storage) {}

  grpc::Status CreateJob(grpc::ServerContext*, const v1::CreateJobRequest* request,
                         v1::Job* job) override {
    if (const absl::Status taken = TakeShardsAsInputs(*request); !taken.ok()) return ToRpc(taken);
    return ReplyWithJob(cluster_->CreateJob(*request), job);
  }

  grpc::Status GetJob(grpc::ServerContext*, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return ReplyWithJob(cluster_->GetJob(request->id()), job);
  }

  grpc::Status ListJobs(grpc::ServerContext*, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    const auto list = [&](int64_t cursor, int limit) { return store_.ListJobs(cursor, limit); };
    const auto served = ServePage(*request, 100, *response, *response->mutable_jobs(), list);
    for (v1::Job& job : *response->mutable_jobs()) job = Published(std::move(job));
    return ToRpc(served.status());
  }

  grpc::Status WatchJob(grpc::ServerContext* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::Job>* writer) override {
    v1::Job sent;
    for (uint64_t seen = 0; !IsFinal(sent.state());) {
      seen = cluster_.AwaitChange(seen, absl::Milliseconds(200));
      absl::StatusOr<v1::Job> job = cluster_->GetJob(request->id());
      if (!job.ok()) return ToRpc(job.status());
      if (context->IsCancelled()) return grpc::Status::CANCELLED;
      if (google::protobuf::util::MessageDifferencer::Equals(*job, sent)) continue;
      sent = *std::move(job);
      if (!writer->Write(Published(sent))) return grpc::Status::CANCELLED;
    }
    return grpc::Status::OK;
  }

  grpc::Status CancelJob(grpc::ServerContext*, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return ReplyWithJob(cluster_->CancelJob(request->id()), job);
  }

  grpc::Status ResumeJob(grpc::ServerContext*, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return ReplyWithJob(cluster_->ResumeJob(*request), job);
  }

  grpc::Status DeleteJob(grpc::ServerContext*, const v1::DeleteJobRequest* request,
                         google::protobuf::Empty*) override {
    return ToRpc(cluster_->DeleteJob(request->id()));
  }

  grpc::Status ListMetrics(grpc::ServerContext*, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    const absl::StatusOr<int> run = RunOf(*request);
    if (!run.ok()) return ToRpc(run.status());
    const auto list = [&](int64_t cursor, int limit) {
      return store_.ListMetrics(request->id(), *run, cursor, limit);
    };
    return ToRpc(
        ServePage(*request, 10000, *response, *response->mutable_metrics(), list).status());
  }

  grpc::Status ListLogs(grpc::ServerContext*, const v1::ListLogsRequest* request,
                        v1::ListLogsResponse* response) override {
    if (const auto job = cluster_->GetJob(request->id()); !job.ok()) return ToRpc(job.status());
    const auto list = [&](int64_t cursor, int limit) {
      return store_.ListLogs(request->id(), cursor, limit);
    };
    const auto cursor = ServePage(*request, 500, *response, *response->mutable_lines(), list);
    if (cursor.ok()) response->set_follow_token(absl::StrCat(*cursor));
    return ToRpc(cursor.status());
  }

  grpc::Status ListEvents(grpc::ServerContext*, const v1::ListEventsRequest* request,
                          v1::ListEventsResponse* response) override {
    if (const auto job = cluster_->GetJob(request->id()); !job.ok()) return ToRpc(job.status());
    const auto list = [&](int64_t cursor, int limit) {
      return store_.ListEvents(request->id(), cursor, limit);
    };
    return ToRpc(ServePage(*request, 500, *response, *response->mutable_events(), list).status());
  }

  grpc::Status ListCheckpoints(grpc::ServerContext*, const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    const absl::StatusOr<int> run = RunOf(*request);
    if (!run.ok()) return ToRpc(run.status());
    const auto list = [&](int64_t cursor, int limit) {
      return store_.ListCheckpoints(request->id(), *run, cursor, limit);
    };
    return ToRpc(
        ServePage(*request, 1000, *response, *response->mutable_checkpoints(), list).status());
  }

  grpc::Status GetCheckpoint(grpc::ServerContext*, const v1::GetCheckpointRequest* request,
                             v1::Checkpoint* checkpoint) override {
    return Reply(CheckpointOf(*request), checkpoint);
  }

  grpc::Status GetMemory(grpc::ServerContext*, const v1::GetMemoryRequest* request,
                         v1::MemoryProfile* profile) override {
    return Reply(MemoryOf(*request), profile);
  }

  grpc::Status GetDistances(grpc::ServerContext*, const v1::GetDistancesRequest* request,
                            v1::Distances* distances) override {
    const absl::StatusOr<v1::Job> job = cluster_->GetJob(request->id());
    const absl::StatusOr<int> run = job.ok() ? FindRun(*job, request->run()) : job.status();
    if (!run.ok()) return ToRpc(run.status());
    return Reply(DistancesOf(*job, *run, request->of_twins(), store_), distances);
  }

  grpc::Status ListWorkers(grpc::ServerContext*, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override {
    const absl::StatusOr<int> limit = PageSize(*request, 1000);
    if (!limit.ok()) return ToRpc(limit.status());
    for (const v1::Worker& worker : cluster_->Workers()) {
      if (worker.name() <= request->page_token()) continue;
      if (response->workers_size() == *limit) {
        response->set_next_page_token(response->workers().rbegin()->name());
        break;
      }
      *response->add_workers() = worker;
    }
    return grpc::Status::OK;
  }

  grpc::Status DrainWorker(grpc::ServerContext*, const v1::DrainWorkerRequest* request,
                           v1::Worker* worker) override {
    return Reply(cluster_->DrainWorker(request->name()), worker);
  }

  grpc::Status UncordonWorker(grpc::ServerContext*, const v1::UncordonWorkerRequest* request,
                              v1::Worker* worker) override {
    return Reply(cluster_->UncordonWorker(request->name()), worker);
  }

 private:
  // The FileService has shards too, so a client does not upload an input that equals one.
  absl::Status TakeShardsAsInputs(const v1::CreateJobRequest& request) {
    for (const v1::InputFile& input : request.inputs()) {
      if (storage_.inputs().Find(input.digest()).ok()) continue;
      ASSIGN_OR_RETURN(const std::string folder, store_.FolderOfShard(input.digest(), ""));
      if (!folder.empty()) RETURN_IF_ERROR(storage_.CopyToInputs(folder, input.digest()));
    }
    return absl::OkStatus();
  }

  template <typename Request>
  absl::StatusOr<int> RunOf(const Request& request) {
    ASSIGN_OR_RETURN(const v1::Job job, cluster_->GetJob(request.id()));
    return FindRun(job, request.run());
  }

  absl::StatusOr<v1::Checkpoint> CheckpointOf(const v1::GetCheckpointRequest& request) {
    ASSIGN_OR_RETURN(const int run, RunOf(request));
    const auto step = request.has_step() ? std::optional(request.step()) : std::nullopt;
    ASSIGN_OR_RETURN(auto saved, store_.GetCheckpoint(request.id(), run, step));
    if (saved && saved->summary.damage().empty()) return std::move(saved->manifest);
    return absl::FailedPreconditionError(
        absl::StrCat(saved ? "that checkpoint is damaged" : "the run has no checkpoint",
                     step && !saved ? absl::StrCat(" of step ", *step) : "",
                     "; `lockstep checkpoints` shows those that it has"));
  }

  absl::StatusOr<v1::MemoryProfile> MemoryOf(const v1::GetMemoryRequest& request) {
    ASSIGN_OR_RETURN(const v1::Job job, cluster_->GetJob(request.id()));
    ASSIGN_OR_RETURN(const int run, FindRun(job, request.run()));
    const int stages =
        (job.runs(run).has_mesh() ? job.runs(run).mesh() : job.runs(run).spec().mesh()).pipeline();
    if (request.stage() < 0 || request.stage() >= stages)
      return BadInput("stage is ", request.stage(), "; the run has stages 0 to ", stages - 1);
    ASSIGN_OR_RETURN(auto profile, store_.GetMemory(request.id(), run, request.stage()));
    if (profile) return *std::move(profile);
    return absl::FailedPreconditionError(
        "the run has no memory records; it takes them in its last step");
  }

  SharedCluster& cluster_;
  JobStore& store_;
  const Storage& storage_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(SharedCluster& cluster, JobStore& store,
                                              const Storage& storage) {
  return std::make_unique<JobService>(cluster, store, storage);
}

}  // namespace lockstep
