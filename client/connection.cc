#include "client/connection.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "common/digest.h"
#include "common/file_client.h"
#include "common/job_state.h"
#include "common/rpc.h"
#include "common/status.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep {
namespace {

using Stub = v1::JobService::Stub;

constexpr absl::Duration kPatience = absl::Minutes(1);
constexpr absl::Duration kRetryPause = absl::Milliseconds(200);

template <typename Request>
Request About(const std::string& id) {
  Request request;
  request.set_id(id);
  return request;
}

template <typename Request>
Request AboutWorker(const std::string& name) {
  Request request;
  request.set_name(name);
  return request;
}

}  // namespace

class Connection::Stubs {
 public:
  explicit Stubs(std::string address)
      : address_(std::move(address)), channel_(Dial(address_)), jobs_(channel_), files_(channel_) {}

  Stub& jobs() { return jobs_; }
  FileClient& files() { return files_; }

  // Repeats `call` while a coordinator that has answered before is unavailable.
  absl::Status Persist(absl::FunctionRef<absl::Status()> call) {
    for (;; absl::SleepFor(kRetryPause)) {
      absl::Status status = call();
      if (!IsPassing(status)) {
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

  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                            Response*),
                               const Request& request) {
    absl::StatusOr<Response> response;
    RETURN_IF_ERROR(Persist([&] { return (response = Call(jobs_, method, request)).status(); }));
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

 private:
  absl::Status Unreachable(const absl::Status& cause) const {
    return absl::UnavailableError(
        absl::StrCat("cannot reach the coordinator at ", address_, ": ", cause.message()));
  }

  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
  Stub jobs_;
  FileClient files_;
  bool has_answered_ = false;
  absl::Time silent_since_ = absl::InfiniteFuture();
};

Connection::Connection(std::string address) : stubs_(std::make_unique<Stubs>(std::move(address))) {}

Connection::~Connection() = default;

absl::StatusOr<v1::Job> Connection::Submit(const v1::JobSpec& spec,
                                           std::span<const v1::LocalFile> files,
                                           const std::string& worker) {
  v1::CreateJobRequest request;
  *request.mutable_spec() = spec;
  request.set_request_id(RandomHex() + RandomHex());
  request.set_worker(worker);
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

absl::StatusOr<v1::ListJobsResponse> Connection::Jobs() {
  return stubs_->AskForAll(&Stub::ListJobs, v1::ListJobsRequest());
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
  return stubs_->Ask(&Stub::DrainWorker, AboutWorker<v1::DrainWorkerRequest>(worker));
}

absl::StatusOr<v1::Worker> Connection::Uncordon(const std::string& worker) {
  return stubs_->Ask(&Stub::UncordonWorker, AboutWorker<v1::UncordonWorkerRequest>(worker));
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
