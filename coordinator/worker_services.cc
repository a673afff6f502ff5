#include "coordinator/worker_services.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/rpc.h"
#include "common/status.h"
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
  WorkerService(SharedCluster& cluster, const Storage& storage, const std::atomic<bool>& closing)
      : cluster_(cluster), storage_(storage), closing_(closing) {}

  grpc::Status Register(grpc::ServerContext* context, const v1::RegisterRequest* request,
                        grpc::ServerWriter<v1::RegisterResponse>* writer) override {
    v1::RegisterRequest joining = *request;
    if (joining.worker().address().empty())
      joining.mutable_worker()->set_address(PeerAddress(context->peer()));
    const absl::StatusOr<Cluster::Session> session = cluster_->Join(joining);
    if (!session.ok()) return ToRpc(session.status());

    v1::RegisterResponse sent;
    for (uint64_t seen = 0; !context->IsCancelled();) {
      seen = cluster_.AwaitChange(seen, absl::Milliseconds(100));
      absl::StatusOr<v1::RegisterResponse> wanted = cluster_->Assignments(*session);
      if (!wanted.ok()) return ToRpc(wanted.status());
      if (google::protobuf::util::MessageDifferencer::Equals(*wanted, sent)) continue;
      sent = *std::move(wanted);
      if (!writer->Write(sent)) break;
    }
    if (!closing_) cluster_->Disconnect(*session);
    return grpc::Status::CANCELLED;
  }

  grpc::Status Heartbeat(grpc::ServerContext*, const v1::HeartbeatRequest* request,
                         Empty*) override {
    return ToRpc(cluster_->Heartbeat(*request));
  }

  grpc::Status ReportAttempt(grpc::ServerContext*, const v1::ReportAttemptRequest* request,
                             Empty*) override {
    return ToRpc(cluster_->Report(*request));
  }

  grpc::Status GetRestorePoint(grpc::ServerContext*, const v1::GetRestorePointRequest* request,
                               v1::RestorePoint* point) override {
    absl::StatusOr<JobStore::SavedCheckpoint> saved = cluster_->RestorePoint(*request);
    if (!saved.ok()) return ToRpc(saved.status());
    *point->mutable_checkpoint() = std::move(saved->manifest);
    point->set_folder(storage_.LocateShared(saved->folder));
    return grpc::Status::OK;
  }

  grpc::Status WriteShard(grpc::ServerContext*, const v1::WriteShardRequest* request,
                          Empty*) override {
    const absl::Status allowed = cluster_->CheckAttempt(request->lease_id(), request->attempt_id());
    return ToRpc(allowed.ok() ? Within("on the coordinator", storage_.WriteShard(*request))
                              : allowed);
  }

 private:
  SharedCluster& cluster_;
  const Storage& storage_;
  const std::atomic<bool>& closing_;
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

std::unique_ptr<grpc::Service> MakeWorkerService(SharedCluster& cluster, const Storage& storage,
                                                 const std::atomic<bool>& closing) {
  return std::make_unique<WorkerService>(cluster, storage, closing);
}

std::unique_ptr<grpc::Service> MakeRendezvousService(Rendezvous& rendezvous) {
  return std::make_unique<RendezvousService>(rendezvous);
}

}  // namespace lockstep
