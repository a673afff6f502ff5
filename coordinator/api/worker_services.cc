#include "coordinator/api/worker_services.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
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
grpc::Status ServeWorker(Parts& parts, const grpc::ServerContext* context, Response* response,
                         Handler handle) {
  return Serve(parts.gate, context, Right::kWork, response,
               [&](const Caller&) { return handle(); });
}

class WorkerService final
    : public v1::WorkerService::WithCallbackMethod_Register<v1::WorkerService::Service> {
 public:
  explicit WorkerService(Parts& parts) : parts_(parts) {}

  grpc::ServerWriteReactor<v1::RegisterResponse>* Register(
      grpc::CallbackServerContext* context, const v1::RegisterRequest* request) override {
    const auto visit =
        std::make_shared<Visit>(Admit(parts_.gate, *context, Right::kWork), *request);
    if (request->worker().address().empty())
      visit->request.mutable_worker()->set_address(PeerAddress(context->peer()));
    return parts_.feeds.Open<v1::RegisterResponse>(
        request->worker().name(), {.read = [this, visit] { return Wanted(*visit); },
                                   .on_cancel = [this, visit] { End(*visit); }});
  }

  grpc::Status Heartbeat(grpc::ServerContext* context, const v1::HeartbeatRequest* request,
                         Empty* none) override {
    return ServeWorker(parts_, context, none, [&] { return parts_.cluster->Heartbeat(*request); });
  }

  grpc::Status ReportAttempt(grpc::ServerContext* context, const v1::ReportAttemptRequest* request,
                             Empty* none) override {
    return ServeWorker(parts_, context, none, [&] { return parts_.cluster->Report(*request); });
  }

  grpc::Status GetRestorePoint(grpc::ServerContext* context,
                               const v1::GetRestorePointRequest* request,
                               v1::RestorePoint* point) override {
    return ServeWorker(parts_, context, point, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(JobStore::SavedCheckpoint saved, parts_.cluster->RestorePoint(*request));
      *point->mutable_checkpoint() = std::move(saved.manifest);
      point->set_folder(parts_.storage.LocateShared(saved.folder));
      return absl::OkStatus();
    });
  }

  grpc::Status WriteShard(grpc::ServerContext* context, const v1::WriteShardRequest* request,
                          Empty* none) override {
    return ServeWorker(parts_, context, none, [&] {
      RETURN_IF_ERROR(parts_.cluster->CheckAttempt(request->lease_id(), request->attempt_id()));
      return Within("on the coordinator", parts_.storage.WriteShard(*request));
    });
  }

  grpc::Status ReportCheck(grpc::ServerContext* context, const v1::ReportCheckRequest* request,
                           Empty* none) override {
    return ServeWorker(parts_, context, none, [&] {
      parts_.checks.Answer(*request);
      return absl::OkStatus();
    });
  }

 private:
  // One call of Register.
  struct Visit {
    absl::StatusOr<Caller> caller;
    v1::RegisterRequest request;
    std::optional<Cluster::Session> session = {};
  };

  void End(const Visit& visit) {
    if (visit.session && !parts_.is_closing) parts_.cluster->Disconnect(*visit.session);
  }

  absl::StatusOr<v1::RegisterResponse> Wanted(Visit& visit) {
    const absl::Status admitted =
        visit.caller.ok() ? parts_.gate.Recheck(*visit.caller) : visit.caller.status();
    if (!admitted.ok()) {
      End(visit);
      return admitted;
    }
    if (!visit.session) {
      ASSIGN_OR_RETURN(visit.session, parts_.cluster->Join(visit.request));
    }
    ASSIGN_OR_RETURN(v1::RegisterResponse wanted, parts_.cluster->Assignments(*visit.session));
    parts_.checks.ListFor(visit.request.worker().name(), wanted);
    return wanted;
  }

  Parts& parts_;
};

class RendezvousService final : public v1::RendezvousService::Service {
 public:
  explicit RendezvousService(Parts& parts) : parts_(parts) {}

  grpc::Status SetKey(grpc::ServerContext* context, const v1::SetKeyRequest* request,
                      Empty* none) override {
    return ServeWorker(parts_, context, none, [&] {
      return parts_.rendezvous.Set(request->attempt_id(), request->key(), request->value());
    });
  }

  grpc::Status GetKey(grpc::ServerContext* context, const v1::GetKeyRequest* request,
                      v1::KeyValue* result) override {
    return ServeWorker(parts_, context, result->mutable_value(), [&] {
      const auto wait = absl::Milliseconds(std::clamp(request->wait_milliseconds(), 0, 1000));
      return parts_.rendezvous.Get(request->attempt_id(), request->key(), wait);
    });
  }

  grpc::Status AddToKey(grpc::ServerContext* context, const v1::AddToKeyRequest* request,
                        v1::KeyValue* result) override {
    return ServeWorker(parts_, context, result->mutable_value(), [&] {
      return parts_.rendezvous.Add(request->attempt_id(), request->key(), request->amount());
    });
  }

 private:
  Parts& parts_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeWorkerService(Parts& parts) {
  return std::make_unique<WorkerService>(parts);
}

std::unique_ptr<grpc::Service> MakeRendezvousService(Parts& parts) {
  return std::make_unique<RendezvousService>(parts);
}

}  // namespace lockstep
