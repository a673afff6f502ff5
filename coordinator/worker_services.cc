#include "coordinator/worker_services.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/rpc.h"
#include "google/protobuf/util/message_differencer.h"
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

class WorkerService final : public v1::WorkerService::Service {
 public:
  explicit WorkerService(Cluster& cluster) : cluster_(cluster) {}

  grpc::Status Register(grpc::ServerContext* context, const v1::RegisterRequest* request,
                        grpc::ServerWriter<v1::RegisterResponse>* writer) override {
    v1::Worker worker = request->worker();
    if (worker.address().empty()) worker.set_address(PeerAddress(context->peer()));
    const absl::StatusOr<std::string> lease = cluster_.Join(worker, absl::Now());
    if (!lease.ok()) return ToRpc(lease.status());

    v1::RegisterResponse sent;
    for (uint64_t seen = 0; !context->IsCancelled();) {
      seen = cluster_.AwaitChange(seen, absl::Milliseconds(100));
      absl::StatusOr<v1::RegisterResponse> wanted = cluster_.Assignments(*lease);
      if (!wanted.ok()) return ToRpc(wanted.status());
      if (google::protobuf::util::MessageDifferencer::Equals(*wanted, sent)) continue;
      sent = *std::move(wanted);
      if (!writer->Write(sent)) break;
    }
    cluster_.Leave(*lease, "disconnected");
    return grpc::Status::CANCELLED;
  }

  grpc::Status Heartbeat(grpc::ServerContext*, const v1::HeartbeatRequest* request,
                         Empty*) override {
    return ToRpc(cluster_.Heartbeat(request->lease_id(), absl::Now()));
  }

  grpc::Status ReportAttempt(grpc::ServerContext*, const v1::ReportAttemptRequest* request,
                             Empty*) override {
    return ToRpc(cluster_.Report(*request));
  }

 private:
  Cluster& cluster_;
};

class RendezvousService final : public v1::RendezvousService::Service {
 public:
  explicit RendezvousService(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  grpc::Status SetKey(grpc::ServerContext*, const v1::SetKeyRequest* request, Empty*) override {
    return ToRpc(rendezvous_.Set(request->attempt_id(), request->key(), request->value()));
  }

  grpc::Status GetKey(grpc::ServerContext*, const v1::GetKeyRequest* request,
                      v1::KeyValue* result) override {
    const auto wait = absl::Milliseconds(std::clamp(request->wait_milliseconds(), 0, 1000));
    return Reply(rendezvous_.Get(request->attempt_id(), request->key(), wait),
                 result->mutable_value());
  }

  grpc::Status AddToKey(grpc::ServerContext*, const v1::AddToKeyRequest* request,
                        v1::KeyValue* result) override {
    return Reply(rendezvous_.Add(request->attempt_id(), request->key(), request->amount()),
                 result->mutable_value());
  }

 private:
  Rendezvous& rendezvous_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeWorkerService(Cluster& cluster) {
  return std::make_unique<WorkerService>(cluster);
}

std::unique_ptr<grpc::Service> MakeRendezvousService(Rendezvous& rendezvous) {
  return std::make_unique<RendezvousService>(rendezvous);
}

}  // namespace lockstep
