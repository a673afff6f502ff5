#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/io/digest.h"
#include "common/log.h"
#include "common/net/rpc.h"
#include "common/proto_time.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "coordinator/files/object_keys.h"
#include "lockstep/v1/rendezvous_service.grpc.pb.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep {
namespace {

using google::protobuf::Empty;
using AttemptFacts = WorkerRequests::AttemptFacts;

// gRPC names a peer "ipv4:1.2.3.4:5", "ipv6:%5B::1%5D:5" or "unix:".
std::string PeerAddress(std::string_view peer) {
  if (!absl::ConsumePrefix(&peer, "ipv4:") && !absl::ConsumePrefix(&peer, "ipv6:")) {
    return "127.0.0.1";
  }
  const std::string address = absl::StrReplaceAll(peer.substr(0, peer.rfind(':')),
                                                  {{"%5B", ""}, {"%5D", ""}, {"%25", "%"}});
  // Ranks must agree on the address family, and "localhost" may have meant either.
  return address == "::1" ? "127.0.0.1" : address;
}

absl::Status KeepTokens(const std::string& job_id, const v1::PublishTokensRequest& request,
                        Components& components) {
  if (request.step() >= 0) return BadInput("tokens are written under a negative step");
  RETURN_IF_ERROR(CheckDigest(request.digest()));
  v1::Checkpoint tokens;
  tokens.set_step(request.step());
  tokens.add_shards()->set_digest(request.digest());
  ASSIGN_OR_RETURN(const std::string folder, components.files.Seal(request.attempt_id(), tokens));
  // Another run of the job may have published the same tokens first.
  if (!components.stores.checkpoints()
           .AddTokens(job_id, request.key(), request.digest(), folder)
           .ok())
    components.janitor.DiscardFolder(folder);
  return absl::OkStatus();
}

absl::Status DropDamagedCopy(const v1::LocateFileRequest& source, Components& components) {
  if (!source.checkpoint_id().empty()) {
    ASSIGN_OR_RETURN(const auto folders,
                     components.stores.checkpoints().DropTokens(source.checkpoint_id()));
    for (const std::string& folder : folders) components.janitor.DiscardFolder(folder);
    return absl::OkStatus();
  }
  const absl::StatusOr<StoredFile> file = components.files.inputs().Resolve(
      source.team(), source.digest(), /*must_own=*/!source.team().empty());
  if (!file.ok()) return absl::IsNotFound(file.status()) ? absl::OkStatus() : file.status();
  // The fault may be the worker's. The coordinator can tell for a file in its own folder.
  if (file->key.empty() &&
      !absl::IsNotFound(components.files.Verify(*file, absl::InfiniteFuture())))
    return absl::OkStatus();
  LogEvent("input_damaged", "and dropped", {{"file", file->name}});
  components.janitor.DiscardDamagedInput(*file);
  return absl::OkStatus();
}

template <typename Response, typename Handler>
grpc::Status ServeWorker(Components& components, const grpc::ServerContext* context,
                         Response* response, Handler handle) {
  return Serve(components.access, context, Permission::kWork, response,
               [&](const Caller&) { return handle(); });
}

class WorkerService final
    : public v1::WorkerService::WithCallbackMethod_Register<v1::WorkerService::Service> {
 public:
  explicit WorkerService(Components& components) : components_(components) {}

  grpc::Status GetTerms(grpc::ServerContext* context, const v1::GetTermsRequest*,
                        v1::Terms* terms) override {
    return ServeWorker(components_, context, terms, [&] {
      *terms->mutable_lease() = ToProto(components_.lease);
      return absl::OkStatus();
    });
  }

  grpc::ServerWriteReactor<v1::RegisterResponse>* Register(
      grpc::CallbackServerContext* context, const v1::RegisterRequest* request) override {
    const auto registration = std::make_shared<Registration>(
        Authorize(components_.access, *context, Permission::kWork), *request);
    if (request->worker().address().empty())
      registration->request.mutable_worker()->set_address(PeerAddress(context->peer()));
    return components_.streams.Open<v1::RegisterResponse>(
        request->worker().name(),
        {.read = [this, registration] { return WantedState(*registration); },
         .on_cancel = [this, registration] { End(*registration); }});
  }

  grpc::Status Heartbeat(grpc::ServerContext* context, const v1::HeartbeatRequest* request,
                         Empty* none) override {
    return ServeWorker(components_, context, none,
                       [&] { return components_.cluster->worker_requests().Heartbeat(*request); });
  }

  grpc::Status ReportAttempt(grpc::ServerContext* context, const v1::ReportAttemptRequest* request,
                             Empty* none) override {
    return ServeWorker(components_, context, none,
                       [&] { return components_.cluster.Report(*request); });
  }

  grpc::Status GetRestorePoint(grpc::ServerContext* context,
                               const v1::GetRestorePointRequest* request,
                               v1::RestorePoint* point) override {
    return ServeWorker(components_, context, point, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const AttemptFacts attempt, FindAttempt(*request));
      ASSIGN_OR_RETURN(
          std::optional<SavedCheckpoint> saved,
          components_.stores.checkpoints().Get(attempt.job_id, attempt.run, attempt.start_step));
      if (!saved) return absl::NotFoundError("the attempt starts from no checkpoint");
      *point->mutable_checkpoint() = std::move(saved->manifest);
      if (!IsBucketFolder(saved->folder))
        point->set_folder(components_.files.folders().LocateShared(saved->folder));
      return absl::OkStatus();
    });
  }

  grpc::Status WriteShard(grpc::ServerContext* context, const v1::WriteShardRequest* request,
                          Empty* none) override {
    return ServeWorker(components_, context, none, [&] {
      RETURN_IF_ERROR(FindAttempt(*request).status());
      if (components_.files.objects() != nullptr)
        return absl::FailedPreconditionError("shards go to object storage; use StartUpload");
      return Within("on the coordinator", components_.files.folders().WriteShard(*request));
    });
  }

  grpc::Status ReportDamage(grpc::ServerContext* context, const v1::ReportDamageRequest* request,
                            Empty* none) override {
    return ServeWorker(components_, context, none,
                       [&] { return DropDamagedCopy(request->source(), components_); });
  }

  grpc::Status DeclareRootFiles(grpc::ServerContext* context,
                                const v1::DeclareRootFilesRequest* request, Empty* none) override {
    return ServeWorker(components_, context, none, [&] {
      return components_.cluster->worker_requests().DeclareRootFiles(*request);
    });
  }

  grpc::Status PublishTokens(grpc::ServerContext* context, const v1::PublishTokensRequest* request,
                             Empty* none) override {
    return ServeWorker(components_, context, none, [&] {
      ASSIGN_OR_RETURN(const AttemptFacts attempt, FindAttempt(*request));
      return KeepTokens(attempt.job_id, *request, components_);
    });
  }

  grpc::Status FindTokens(grpc::ServerContext* context, const v1::FindTokensRequest* request,
                          v1::LocateFileRequest* source) override {
    return ServeWorker(components_, context, source, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const AttemptFacts attempt, FindAttempt(*request));
      ASSIGN_OR_RETURN(const auto found,
                       components_.stores.checkpoints().FindTokens(attempt.job_id, request->key()));
      if (!found) return absl::NotFoundError("no worker has published these tokens");
      *source = *found;
      return absl::OkStatus();
    });
  }

  grpc::Status ReportCheck(grpc::ServerContext* context, const v1::ReportCheckRequest* request,
                           Empty* none) override {
    return ServeWorker(components_, context, none, [&] {
      components_.checks.Answer(*request);
      return absl::OkStatus();
    });
  }

 private:
  // One call of Register. It has a stream once the cluster has accepted the worker.
  struct Registration {
    absl::StatusOr<Caller> caller;
    v1::RegisterRequest request;
    std::optional<WorkerStream> stream = {};
  };

  template <typename Request>
  absl::StatusOr<AttemptFacts> FindAttempt(const Request& request) {
    return components_.cluster->worker_requests().FindAttempt(request.lease_id(),
                                                              request.attempt_id());
  }

  void End(const Registration& registration) {
    if (registration.stream && !components_.is_closing)
      components_.cluster->worker_requests().Disconnect(*registration.stream);
  }

  absl::StatusOr<v1::RegisterResponse> WantedState(Registration& registration) {
    const absl::Status authorized = registration.caller.ok()
                                        ? components_.access.Recheck(*registration.caller)
                                        : registration.caller.status();
    if (!authorized.ok()) {
      End(registration);
      return authorized;
    }
    if (!registration.stream) {
      ASSIGN_OR_RETURN(registration.stream,
                       components_.cluster->worker_requests().Register(registration.request));
    }
    ASSIGN_OR_RETURN(v1::RegisterResponse wanted,
                     components_.cluster->worker_requests().Assignments(*registration.stream));
    components_.checks.ListFor(registration.request.worker().name(), wanted);
    return wanted;
  }

  Components& components_;
};

class RendezvousService final : public v1::RendezvousService::Service {
 public:
  explicit RendezvousService(Components& components) : components_(components) {}

  grpc::Status SetKey(grpc::ServerContext* context, const v1::SetKeyRequest* request,
                      Empty* none) override {
    return ServeWorker(components_, context, none, [&] {
      return components_.rendezvous.Set(request->attempt_id(), request->key(), request->value());
    });
  }

  grpc::Status GetKey(grpc::ServerContext* context, const v1::GetKeyRequest* request,
                      v1::KeyValue* result) override {
    return ServeWorker(components_, context, result->mutable_value(), [&] {
      const auto wait = absl::Milliseconds(std::clamp(request->wait_milliseconds(), 0, 1000));
      return components_.rendezvous.Get(request->attempt_id(), request->key(), wait);
    });
  }

  grpc::Status AddToKey(grpc::ServerContext* context, const v1::AddToKeyRequest* request,
                        v1::KeyValue* result) override {
    return ServeWorker(components_, context, result->mutable_value(), [&] {
      return components_.rendezvous.Add(request->attempt_id(), request->key(), request->amount());
    });
  }

 private:
  Components& components_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeWorkerService(Components& components) {
  return std::make_unique<WorkerService>(components);
}

std::unique_ptr<grpc::Service> MakeRendezvousService(Components& components) {
  return std::make_unique<RendezvousService>(components);
}

}  // namespace lockstep
