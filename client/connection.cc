#include "client/connection.h"

#include <iostream>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "client/signal_catcher.h"
#include "common/io/digest.h"
#include "common/net/rpc.h"
#include "common/spec/job_state.h"
#include "common/spec/local_file.h"
#include "common/status.h"
#include "common/transfer/file_client.h"
#include "lockstep/v1/admin_service.grpc.pb.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep {
namespace {

using Stub = v1::JobService::Stub;
using AdminStub = v1::AdminService::Stub;

constexpr absl::Duration kPatience = absl::Minutes(1);
constexpr absl::Duration kStorePatience = absl::Minutes(5);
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
      : access_(std::move(access)),
        jobs_(channel),
        admin_(channel),
        holds_(channel),
        files_(channel, {.persist = std::bind_front(&Stubs::PersistInRpc, this),
                         .is_wanted = [] { return !SignalCatcher::has_caught(); },
                         .patience = kStorePatience,
                         .on_outage = std::bind_front(&Stubs::TellOfOutage, this)}) {}

  Stub& jobs() { return jobs_; }
  AdminStub& admin() { return admin_; }
  v1::FileService::Stub& holds() { return holds_; }
  FileClient& files() { return files_; }

  // Repeats `call` while a coordinator that has answered before is unavailable.
  absl::Status Persist(absl::FunctionRef<absl::Status()> call) {
    for (;; absl::SleepFor(kRetryPause)) {
      absl::Status status = call();
      if (!IsTransient(status)) {
        Heard();
        return status;
      }
      RETURN_IF_ERROR(SignalCatcher::Check());
      const absl::MutexLock lock(mutex_);
      if (!has_answered_) return Unreachable(status);
      silent_since_ = std::min(silent_since_, absl::Now());
      if (absl::Now() - silent_since_ > kPatience) return Unreachable(status);
    }
  }

  void Heard() {
    const absl::MutexLock lock(mutex_);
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

  // Asks for a removal. If the answer was lost and the call is repeated, the thing is gone already.
  template <typename Service, typename Request>
  absl::Status AskToRemove(grpc::Status (Service::*method)(grpc::ClientContext*, const Request&,
                                                           google::protobuf::Empty*),
                           const Request& request) {
    Service& stub = std::get<Service&>(std::tie(jobs_, admin_));
    bool is_repeat = false;
    return Persist([&] {
      const absl::Status status = Call(stub, method, request, kPatience).status();
      return std::exchange(is_repeat, true) && absl::IsNotFound(status) ? absl::OkStatus() : status;
    });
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
  absl::Status PersistInRpc(FileClient::Rpc call) {
    return Persist([&] {
      grpc::ClientContext context;
      return call(context);
    });
  }

  void TellOfOutage(const absl::Status& outage) {
    const absl::MutexLock lock(mutex_);
    if (!std::exchange(has_told_of_outage_, true))
      std::cerr << outage.message() << "; trying on for " << kStorePatience << '\n';
  }

  Access access_;
  Stub jobs_;
  AdminStub admin_;
  v1::FileService::Stub holds_;
  FileClient files_;
  absl::Mutex mutex_;
  bool has_told_of_outage_ = false;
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
    // An object store cannot tell if the bytes are no longer those that were digested, so every
    // read checks that the file is unchanged.
    v1::LocalFile stamped = file;
    ASSIGN_OR_RETURN(const File opened, File::OpenToRead(file.location()));
    ASSIGN_OR_RETURN(*stamped.mutable_stamp(), opened.ModificationStamp());
    ASSIGN_OR_RETURN(const auto source, OpenLocalFile(stamped, [](const absl::Status&) {}));
    ASSIGN_OR_RETURN(const std::string digest, DigestOfFile(opened.Alias()));
    RETURN_IF_ERROR(
        Within("uploading " + file.location(), stubs_->files().UploadInput(*source, digest)));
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

absl::StatusOr<v1::Job> Connection::Fork(v1::ForkJobRequest request) {
  request.set_request_id(RandomHex() + RandomHex());
  return stubs_->Ask(&Stub::ForkJob, request, kLongCall);
}

absl::StatusOr<v1::Job> Connection::Get(const std::string& id) {
  return stubs_->Ask(&Stub::GetJob, About<v1::GetJobRequest>(id));
}

absl::StatusOr<v1::Job> Connection::Cancel(const std::string& id) {
  return stubs_->Ask(&Stub::CancelJob, About<v1::CancelJobRequest>(id));
}

absl::Status Connection::Delete(const std::string& id) {
  return stubs_->AskToRemove(&Stub::DeleteJob, About<v1::DeleteJobRequest>(id));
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
                                                      std::optional<int> step,
                                                      const std::string& hold) {
  auto request = About<v1::GetCheckpointRequest>(id);
  request.set_run(run);
  if (step) request.set_step(*step);
  request.set_hold(hold);
  return stubs_->Ask(&Stub::GetCheckpoint, request);
}

absl::StatusOr<v1::Hold> Connection::RenewHold(const std::string& id, bool ends) {
  auto request = About<v1::RenewHoldRequest>(id);
  request.set_ends(ends);
  return Call(stubs_->holds(), &v1::FileService::Stub::RenewHold, request, absl::Seconds(5));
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
  return stubs_->AskToRemove(&Stub::RemoveWorker, Named<v1::RemoveWorkerRequest>(worker));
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
  return stubs_->AskToRemove(&AdminStub::RevokeToken, Named<v1::RevokeTokenRequest>(name));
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

absl::Status Connection::Backup(const std::string& hold,
                                absl::FunctionRef<absl::Status(const v1::BackupResponse&)> take) {
  v1::BackupRequest request;
  request.set_hold(hold);
  return stubs_->Persist([&] {
    grpc::ClientContext context;
    return ReadAll(context, *stubs_->admin().Backup(&context, request), [&](const auto& message) {
      stubs_->Heard();
      RETURN_IF_ERROR(SignalCatcher::Check());
      return take(message);
    });
  });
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

absl::Status Connection::Download(const v1::LocateFileRequest& source, ByteSink sink) {
  Digester digester;
  const absl::Status status = stubs_->files().Download(source, [&](std::string_view bytes) {
    stubs_->Heard();
    digester.Add(bytes);
    return sink(bytes);
  });
  RETURN_IF_ERROR(SignalCatcher::Check());
  if (absl::IsNotFound(status))
    return absl::DataLossError(absl::StrCat("the stored file is gone: ", status.message()));
  RETURN_IF_ERROR(status);
  if (digester.Finish() == source.digest()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the stored file ", source.digest(), " is damaged"));
}

}  // namespace lockstep
