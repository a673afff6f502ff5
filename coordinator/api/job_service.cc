#include "absl/strings/numbers.h"
#include "common/net/rpc.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "coordinator/api/submission.h"
#include "coordinator/api/visible_jobs.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep {
namespace {

using Context = grpc::ServerContext;
using google::protobuf::Empty;

template <typename Request>
absl::StatusOr<int> PageSize(const Request& request, int most) {
  if (request.page_size() < 0) return BadInput("page_size is negative");
  return request.page_size() == 0 ? most : std::min(request.page_size(), most);
}

// Answers a List RPC. It fills `items` and the response's `next_page_token` from the page that
// `list(cursor, limit)` returns. The result is the cursor after that page.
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

class JobService final
    : public v1::JobService::WithCallbackMethod_WatchJob<v1::JobService::Service> {
 public:
  explicit JobService(Components& components) : components_(components) {}

  grpc::Status CreateJob(Context* context, const v1::CreateJobRequest* request,
                         v1::Job* job) override {
    return Serve(components_.access, context, Permission::kWrite, job, [&](const Caller& caller) {
      return CreateJobFor(caller, *request, components_, absl::FromChrono(context->deadline()),
                          [&] { return !context->IsCancelled(); });
    });
  }

  grpc::Status PlanJob(Context* context, const v1::PlanJobRequest* request,
                       v1::Plan* plan) override {
    return Serve(components_.access, context, Permission::kWrite, plan, [&](const Caller& caller) {
      return PlanJobFor(caller, *request, components_, [&] { return !context->IsCancelled(); });
    });
  }

  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return Serve(components_.access, context, Permission::kWrite, job, [&](const Caller& caller) {
      return ResumeJobFor(caller, *request, components_, absl::FromChrono(context->deadline()),
                          [&] { return !context->IsCancelled(); });
    });
  }

  grpc::Status ForkJob(Context* context, const v1::ForkJobRequest* request, v1::Job* job) override {
    return Serve(components_.access, context, Permission::kWrite, job, [&](const Caller& caller) {
      return ForkJobFor(caller, *request, components_, absl::FromChrono(context->deadline()),
                        [&] { return !context->IsCancelled(); });
    });
  }

  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return Serve(
        components_.access, context, Permission::kWrite, job,
        [&](const Caller& caller) -> absl::StatusOr<v1::Job> {
          const VisibleJobs jobs(components_, caller);
          RETURN_IF_ERROR(jobs.Find(request->id()).status());
          RETURN_IF_ERROR(components_.cluster->job_requests().Cancel(request->id()).status());
          caller.Log("job_cancelled", "job", request->id());
          return jobs.Get(request->id());
        });
  }

  grpc::Status DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                         Empty* none) override {
    return Serve(components_.access, context, Permission::kWrite, none, [&](const Caller& caller) {
      RETURN_IF_ERROR(VisibleJobs(components_, caller).Find(request->id()).status());
      RETURN_IF_ERROR(components_.cluster->job_requests().Delete(request->id()));
      caller.Log("job_deleted", "job", request->id());
      components_.janitor.CatchUp();
      return absl::OkStatus();
    });
  }

  grpc::Status GetJob(Context* context, const v1::GetJobRequest* request, v1::Job* job) override {
    return Read(context, job, [&](const VisibleJobs& jobs) { return jobs.Get(request->id()); });
  }

  grpc::Status ListJobs(Context* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Read(context, response, [&](const VisibleJobs& jobs) {
      const auto list = [&](int64_t cursor, int limit) {
        return jobs.List(*request, cursor, limit);
      };
      return ServePage(*request, 100, *response, *response->mutable_jobs(), list).status();
    });
  }

  grpc::ServerWriteReactor<v1::Job>* WatchJob(grpc::CallbackServerContext* context,
                                              const v1::WatchJobRequest* request) override {
    const auto read = [this, id = request->id(),
                       caller = Authorize(components_.access, *context,
                                          Permission::kRead)]() -> absl::StatusOr<v1::Job> {
      RETURN_IF_ERROR(caller.ok() ? components_.access.Recheck(*caller) : caller.status());
      return VisibleJobs(components_, *caller).Get(id);
    };
    return components_.streams.Open<v1::Job>(
        request->id(),
        {.read = read, .is_last = [](const v1::Job& job) { return IsFinal(job.state()); }});
  }

  grpc::Status ListMetrics(Context* context, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return Read(context, response, [&](const VisibleJobs& jobs) -> absl::Status {
      ASSIGN_OR_RETURN(const int run, jobs.FindRun(request->id(), request->run()));
      const auto list = [&](int64_t cursor, int limit) {
        return components_.stores.results().ListMetrics(
            request->id(), run, std::max<int64_t>(cursor, request->after_step()), limit);
      };
      return ServePage(*request, 10000, *response, *response->mutable_metrics(), list).status();
    });
  }

  grpc::Status ListLogs(Context* context, const v1::ListLogsRequest* request,
                        v1::ListLogsResponse* response) override {
    return Read(context, response, [&](const VisibleJobs& jobs) -> absl::Status {
      RETURN_IF_ERROR(jobs.Find(request->id()).status());
      const auto list =
          std::bind_front(&ResultStore::ListLogs, &components_.stores.results(), request->id());
      ASSIGN_OR_RETURN(const int64_t cursor,
                       ServePage(*request, 500, *response, *response->mutable_lines(), list));
      response->set_follow_token(absl::StrCat(cursor));
      return absl::OkStatus();
    });
  }

  grpc::Status ListEvents(Context* context, const v1::ListEventsRequest* request,
                          v1::ListEventsResponse* response) override {
    return Read(context, response, [&](const VisibleJobs& jobs) -> absl::Status {
      RETURN_IF_ERROR(jobs.Find(request->id()).status());
      const auto list =
          std::bind_front(&JobStore::ListEvents, &components_.stores.jobs(), request->id());
      return ServePage(*request, 500, *response, *response->mutable_events(), list).status();
    });
  }

  grpc::Status ListCheckpoints(Context* context, const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return Read(context, response, [&](const VisibleJobs& jobs) -> absl::Status {
      ASSIGN_OR_RETURN(const v1::Job job, jobs.Find(request->id()));
      ASSIGN_OR_RETURN(const int run, FindRun(job, request->run()));
      const auto list = std::bind_front(&CheckpointStore::List, &components_.stores.checkpoints(),
                                        request->id(), run);
      auto& listed = *response->mutable_checkpoints();
      RETURN_IF_ERROR(ServePage(*request, 1000, *response, listed, list).status());
      for (v1::CheckpointSummary& saved : listed)
        saved.set_is_best(saved.step() == job.runs(run).best_step());
      return absl::OkStatus();
    });
  }

  grpc::Status GetCheckpoint(Context* context, const v1::GetCheckpointRequest* request,
                             v1::Checkpoint* checkpoint) override {
    const Permission permission = request->hold().empty() ? Permission::kRead : Permission::kWrite;
    return Serve(components_.access, context, permission, checkpoint,
                 [&](const Caller& caller) -> absl::StatusOr<v1::Checkpoint> {
                   ASSIGN_OR_RETURN(SavedCheckpoint saved,
                                    VisibleJobs(components_, caller).Checkpoint(*request));
                   return std::move(saved.manifest);
                 });
  }

  grpc::Status GetMemory(Context* context, const v1::GetMemoryRequest* request,
                         v1::MemoryProfile* profile) override {
    return Read(context, profile, [&](const VisibleJobs& jobs) {
      return jobs.Memory(request->id(), request->run(), request->stage());
    });
  }

  grpc::Status GetTimeline(Context* context, const v1::GetTimelineRequest* request,
                           v1::Timeline* timeline) override {
    return Read(context, timeline,
                [&](const VisibleJobs& jobs) { return jobs.Timeline(*request); });
  }

  grpc::Status GetDistances(Context* context, const v1::GetDistancesRequest* request,
                            v1::Distances* distances) override {
    return Read(context, distances, [&](const VisibleJobs& jobs) {
      return jobs.Distances(request->id(), request->run(), request->of_twins());
    });
  }

  grpc::Status ListWorkers(Context* context, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override {
    return Read(context, response, [&](const VisibleJobs&) -> absl::Status {
      ASSIGN_OR_RETURN(const int limit, PageSize(*request, 1000));
      const std::vector<v1::Worker> workers = components_.cluster->admin_requests().ListWorkers();
      for (const v1::Worker& worker : workers) {
        if (worker.name() <= request->page_token()) continue;
        if (response->workers_size() == limit) {
          response->set_next_page_token(response->workers().rbegin()->name());
          break;
        }
        *response->add_workers() = worker;
      }
      return absl::OkStatus();
    });
  }

  grpc::Status DrainWorker(Context* context, const v1::DrainWorkerRequest* request,
                           v1::Worker* worker) override {
    return ChangeWorker(context, "worker_drained", &AdminRequests::DrainWorker, request->name(),
                        worker);
  }

  grpc::Status CordonWorker(Context* context, const v1::CordonWorkerRequest* request,
                            v1::Worker* worker) override {
    return ChangeWorker(context, "worker_cordoned", &AdminRequests::CordonWorker, request->name(),
                        worker);
  }

  grpc::Status UncordonWorker(Context* context, const v1::UncordonWorkerRequest* request,
                              v1::Worker* worker) override {
    return ChangeWorker(context, "worker_uncordoned", &AdminRequests::UncordonWorker,
                        request->name(), worker);
  }

  grpc::Status RemoveWorker(Context* context, const v1::RemoveWorkerRequest* request,
                            Empty* none) override {
    return ChangeWorker(context, "worker_removed", &AdminRequests::RemoveWorker, request->name(),
                        none);
  }

 private:
  template <typename Response, typename Handler>
  grpc::Status Read(const Context* context, Response* response, Handler handle) {
    return Serve(components_.access, context, Permission::kRead, response,
                 [&](const Caller& caller) { return handle(VisibleJobs(components_, caller)); });
  }

  template <typename Change, typename Response>
  grpc::Status ChangeWorker(const Context* context, const char* event, Change change,
                            const std::string& name, Response* response) {
    return Serve(components_.access, context, Permission::kAdminister, response,
                 [&](const Caller& caller) {
                   auto result = std::invoke(change, components_.cluster->admin_requests(), name);
                   if (result.ok()) caller.Log(event, "worker", name);
                   return result;
                 });
  }

  Components& components_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(Components& components) {
  return std::make_unique<JobService>(components);
}

}  // namespace lockstep
