#include "client/connection.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "common/io/digest.h"
#include "common/net/file_client.h"
#include "common/net/rpc.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "lockstep/v1/admin_service.grpc.pb.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep {
namespace {

using Stub = v1::JobService::Stub;
using AdminStub = v1::AdminService::Stub;

constexpr absl::Duration kPatience = absl::Minutes(1);
// For calls that read all of a job's data, or delete many jobs.
constexpr absl::Duration kLongCall = absl::Hours(2);
constexpr absl::Duration kRetryPause = absl::Milliseconds(200);

template <typename Request>
Request About(const std::string& id) {
  Request request;
  request.set_id(id);
  return request;
}

template <typename Request>
Request Named(const std::string& name) {
  Request request;
  request.set_name(name);
  return request;
}

}  // namespace

class Connection::Stubs {
 public:
  Stubs(Access access, const std::shared_ptr<grpc::Channel>& channel)
      : access_(std::move(access)), jobs_(channel), admin_(channel), files_(channel) {}

  Stub& jobs() { return jobs_; }
  AdminStub& admin() { return admin_; }
  FileClient& files() { return files_; }

  // Repeats `call` while a coordinator that has answered before is unavailable.
  absl::Status Persist(absl::FunctionRef<absl::Status()> call) {
    for (;; absl::SleepFor(kRetryPause)) {
      absl::Status status = call();
      if (!IsTransient(status)) {
        Heard();
        return status;
      }
      if (!has_answered_) return Unreachable(status);
      silent_since_ = std::min(silent_since_, absl::Now());
      if (absl::Now() - silent_since_ > kPatience) return Unreachable(status);
    }
  }

  void Heard() {
    has_answered_ = true;
    silent_since_ = absl::InfiniteFuture();
  }

  template <typename Service, typename Request, typename Response>
  absl::StatusOr<Response> Ask(grpc::Status (Service::*method)(grpc::ClientContext*, const Request&,
                                                               Response*),
                               const Request& request, absl::Duration timeout = kPatience) {
    Service& stub = std::get<Service&>(std::tie(jobs_, admin_));
    absl::StatusOr<Response> response;
    const absl::Status status =
        Persist([&] { return (response = Call(stub, method, request, timeout)).status(); });
    if (absl::IsUnimplemented(status))
      return absl::UnimplementedError("the coordinator is of an earlier release; upgrade it");
    RETURN_IF_ERROR(status);
    return response;
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> AskForAll(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                  const Request&, Response*),
                                     Request request) {
    Response all;
    do {
      ASSIGN_OR_RETURN(const Response page, Ask(method, request));
      all.MergeFrom(page);
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    all.clear_next_page_token();
    return all;
  }

  absl::Status Unreachable(const absl::Status& cause) const {
    return absl::UnavailableError(ExplainUnreachable(access_, cause.message()));
  }

 private:
  Access access_;
  Stub jobs_;
  AdminStub admin_;
  FileClient files_;
  bool has_answered_ = false;
  absl::Time silent_since_ = absl::InfiniteFuture();
};

Connection::Connection(std::unique_ptr<Stubs> stubs) : stubs_(std::move(stubs)) {}

Connection::~Connection() = default;

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const Access& access) {
  ASSIGN_OR_RETURN(const auto channel, OpenChannel(access));
  return std::unique_ptr<Connection>(new Connection(std::make_unique<Stubs>(access, channel)));
}

absl::Status Connection::Upload(std::span<const v1::LocalFile> files,
                                v1::CreateJobRequest& request) {
  for (const v1::LocalFile& file : files) {
    ASSIGN_OR_RETURN(const std::string digest, DigestOfFile(file.location()));
    RETURN_IF_ERROR(Within("uploading " + file.location(), stubs_->Persist([&] {
      return stubs_->files().Upload(file.location(), digest, [] { return absl::OkStatus(); });
    })));
    v1::InputFile& input = *request.add_inputs();
    input.set_path(file.path());
    input.set_member(file.member());
    input.set_digest(digest);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Plan> Connection::Plan(const v1::CreateJobRequest& job, bool estimate) {
  v1::PlanJobRequest request;
  *request.mutable_spec() = job.spec();
  *request.mutable_inputs() = job.inputs();
  request.set_estimate(estimate);
  request.set_worker(job.worker());
  return stubs_->Ask(&Stub::PlanJob, request, kLongCall);
}

absl::StatusOr<v1::Job> Connection::Create(v1::CreateJobRequest request) {
  request.set_request_id(RandomHex() + RandomHex());
  return stubs_->Ask(&Stub::CreateJob, request);
}

absl::StatusOr<v1::Job> Connection::Resume(v1::ResumeJobRequest request) {
  request.set_request_id(RandomHex() + RandomHex());
  return stubs_->Ask(&Stub::ResumeJob, request);
}

absl::StatusOr<v1::Job> Connection::Get(const std::string& id) {
  return stubs_->Ask(&Stub::GetJob, About<v1::GetJobRequest>(id));
}

absl::StatusOr<v1::Job> Connection::Cancel(const std::string& id) {
  return stubs_->Ask(&Stub::CancelJob, About<v1::CancelJobRequest>(id));
}

absl::Status Connection::Delete(const std::string& id) {
  return stubs_->Ask(&Stub::DeleteJob, About<v1::DeleteJobRequest>(id)).status();
}

absl::StatusOr<v1::Job> Connection::Watch(const std::string& id,
                                          const std::function<void(const v1::Job&)>& on_change,
                                          const std::function<bool()>& interrupted) {
  v1::Job job;
  RETURN_IF_ERROR(stubs_->Persist([&] {
    grpc::ClientContext context;
    absl::Notification done;
    std::thread sentry([&] {
      while (!done.WaitForNotificationWithTimeout(absl::Milliseconds(50))) {
        if (interrupted()) context.TryCancel();
      }
    });
    const auto reader = stubs_->jobs().WatchJob(&context, About<v1::WatchJobRequest>(id));
    for (v1::Job next; reader->Read(&next);) {
      stubs_->Heard();
      job = next;
      on_change(job);
    }
    absl::Status status = FromRpc(reader->Finish());
    done.Notify();
    sentry.join();
    return IsFinal(job.state()) || interrupted() ? absl::OkStatus() : status;
  }));
  if (!IsFinal(job.state())) return absl::CancelledError("interrupted");
  return job;
}

absl::StatusOr<v1::ListJobsResponse> Connection::Jobs(const v1::ListJobsRequest& filter) {
  return stubs_->AskForAll(&Stub::ListJobs, filter);
}

absl::StatusOr<v1::ListWorkersResponse> Connection::Workers() {
  return stubs_->AskForAll(&Stub::ListWorkers, v1::ListWorkersRequest());
}

absl::StatusOr<v1::ListMetricsResponse> Connection::Metrics(const std::string& id,
                                                            const std::string& run) {
  auto request = About<v1::ListMetricsRequest>(id);
  request.set_run(run);
  return stubs_->AskForAll(&Stub::ListMetrics, request);
}

absl::StatusOr<v1::ListLogsResponse> Connection::Logs(const std::string& id,
                                                      const std::string& token) {
  auto request = About<v1::ListLogsRequest>(id);
  request.set_page_token(token);
  return stubs_->AskForAll(&Stub::ListLogs, request);
}

absl::StatusOr<v1::ListEventsResponse> Connection::Events(const std::string& id) {
  return stubs_->AskForAll(&Stub::ListEvents, About<v1::ListEventsRequest>(id));
}

absl::StatusOr<v1::ListCheckpointsResponse> Connection::Checkpoints(const std::string& id,
                                                                    const std::string& run) {
  auto request = About<v1::ListCheckpointsRequest>(id);
  request.set_run(run);
  return stubs_->AskForAll(&Stub::ListCheckpoints, request);
}

absl::StatusOr<v1::Checkpoint> Connection::Checkpoint(const std::string& id, const std::string& run,
                                                      std::optional<int> step) {
  auto request = About<v1::GetCheckpointRequest>(id);
  request.set_run(run);
  if (step) request.set_step(*step);
  return stubs_->Ask(&Stub::GetCheckpoint, request);
}

absl::StatusOr<v1::Worker> Connection::Drain(const std::string& worker) {
  return stubs_->Ask(&Stub::DrainWorker, Named<v1::DrainWorkerRequest>(worker));
}

absl::StatusOr<v1::Worker> Connection::Uncordon(const std::string& worker) {
  return stubs_->Ask(&Stub::UncordonWorker, Named<v1::UncordonWorkerRequest>(worker));
}

absl::StatusOr<v1::Worker> Connection::Cordon(const std::string& worker) {
  return stubs_->Ask(&Stub::CordonWorker, Named<v1::CordonWorkerRequest>(worker));
}

absl::Status Connection::RemoveWorker(const std::string& worker) {
  return stubs_->Ask(&Stub::RemoveWorker, Named<v1::RemoveWorkerRequest>(worker)).status();
}

absl::StatusOr<v1::ClusterFacts> Connection::Cluster() {
  return stubs_->Ask(&AdminStub::GetCluster, v1::GetClusterRequest());
}

absl::StatusOr<v1::Token> Connection::CreateToken(const v1::CreateTokenRequest& request) {
  return stubs_->Ask(&AdminStub::CreateToken, request);
}

absl::StatusOr<v1::ListTokensResponse> Connection::Tokens() {
  return stubs_->Ask(&AdminStub::ListTokens, v1::ListTokensRequest());
}

absl::Status Connection::RevokeToken(const std::string& name) {
  return stubs_->Ask(&AdminStub::RevokeToken, Named<v1::RevokeTokenRequest>(name)).status();
}

absl::StatusOr<v1::ListTeamsResponse> Connection::Teams() {
  return stubs_->Ask(&AdminStub::ListTeams, v1::ListTeamsRequest());
}

absl::StatusOr<v1::Team> Connection::SetTeam(const v1::Team& team) {
  v1::SetTeamRequest request;
  *request.mutable_team() = team;
  return stubs_->Ask(&AdminStub::SetTeam, request);
}

absl::StatusOr<v1::CollectGarbageResponse> Connection::CollectGarbage(
    const v1::CollectGarbageRequest& request) {
  return stubs_->Ask(&AdminStub::CollectGarbage, request, kLongCall);
}

absl::Status Connection::Backup(absl::FunctionRef<absl::Status(const v1::BackupResponse&)> take) {
  grpc::ClientContext context;
  const absl::Status status = ReadAll(context, *stubs_->admin().Backup(&context, {}), take);
  return IsTransient(status) ? stubs_->Unreachable(status) : status;
}

absl::StatusOr<v1::MemoryProfile> Connection::Memory(const std::string& id, const std::string& run,
                                                     int stage) {
  auto request = About<v1::GetMemoryRequest>(id);
  request.set_run(run);
  request.set_stage(stage);
  return stubs_->Ask(&Stub::GetMemory, request);
}

absl::StatusOr<v1::Distances> Connection::Distances(const std::string& id, const std::string& run,
                                                    bool of_twins) {
  auto request = About<v1::GetDistancesRequest>(id);
  request.set_run(run);
  request.set_of_twins(of_twins);
  return stubs_->Ask(&Stub::GetDistances, request);
}

absl::StatusOr<v1::Timeline> Connection::Timeline(const std::string& id, const std::string& run,
                                                  int rank) {
  auto request = About<v1::GetTimelineRequest>(id);
  request.set_run(run);
  request.set_rank(rank);
  return stubs_->Ask(&Stub::GetTimeline, request);
}

absl::Status Connection::Download(const std::string& digest, ByteSink sink,
                                  const std::string& checkpoint_id) {
  v1::DownloadFileRequest request;
  request.set_digest(digest);
  request.set_checkpoint_id(checkpoint_id);
  Digester digester;
  const absl::Status status = stubs_->Persist([&] {
    grpc::ClientContext context;
    return stubs_->files().Download(context, request, [&](std::string_view bytes) {
      stubs_->Heard();
      digester.Add(bytes);
      return sink(bytes);
    });
  });
  if (absl::IsNotFound(status)) {
    return absl::DataLossError(
        absl::StrCat("the coordinator's file is gone, or its checkpoint was ",
                     "pruned meanwhile: ", status.message()));
  }
  RETURN_IF_ERROR(status);
  if (digester.Finish() == digest) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the coordinator's file ", digest, " is damaged"));
}

}  // namespace lockstep
