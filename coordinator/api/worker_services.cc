#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "lockstep/v1/rendezvous_service.grpc.pb.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep {
namespace {

using google::protobuf::Empty;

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
                       [&] { return components_.cluster->worker_requests().Report(*request); });
  }

  grpc::Status GetRestorePoint(grpc::ServerContext* context,
                               const v1::GetRestorePointRequest* request,
                               v1::RestorePoint* point) override {
    return ServeWorker(components_, context, point, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(SavedCheckpoint saved,
                       components_.cluster->worker_requests().RestorePoint(*request));
      *point->mutable_checkpoint() = std::move(saved.manifest);
      point->set_folder(components_.files.LocateShared(saved.folder));
      return absl::OkStatus();
    });
  }

  grpc::Status WriteShard(grpc::ServerContext* context, const v1::WriteShardRequest* request,
                          Empty* none) override {
    return ServeWorker(components_, context, none, [&] {
      RETURN_IF_ERROR(components_.cluster->worker_requests().CheckAttempt(request->lease_id(),
                                                                          request->attempt_id()));
      return Within("on the coordinator", components_.files.WriteShard(*request));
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
