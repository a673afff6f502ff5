#include "worker/rank_server.h"

#include <sys/socket.h>

#include <array>

#include "common/net/rpc.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/server_posix.h"
#include "lockstep/v1/rank.grpc.pb.h"
#include "lockstep/v1/rendezvous_service.grpc.pb.h"

namespace lockstep {
namespace {

using google::protobuf::Empty;

class RankService final : public v1::RankService::Service {
 public:
  explicit RankService(RankServer::Handler& handler) : handler_(handler) {}

  grpc::Status SendReport(grpc::ServerContext*, const v1::SendReportRequest* request,
                          v1::SendReportResponse* response) override {
    return Reply(handler_.TakeReport(request->rank(), request->report()), response);
  }

  grpc::Status SendPulse(grpc::ServerContext*, const v1::SendPulseRequest* request,
                         Empty*) override {
    handler_.TakeHeartbeat(request->position());
    return grpc::Status::OK;
  }

  grpc::Status FetchShard(grpc::ServerContext*, const v1::FetchShardRequest* request,
                          v1::LocalFile* file) override {
    return Reply(handler_.FetchShard(*request), file);
  }

 private:
  RankServer::Handler& handler_;
};

class RendezvousRelay final : public v1::RendezvousService::Service {
 public:
  explicit RendezvousRelay(const std::shared_ptr<grpc::Channel>& coordinator)
      : stub_(coordinator) {}

  grpc::Status SetKey(grpc::ServerContext* context, const v1::SetKeyRequest* request,
                      Empty* response) override {
    return stub_.SetKey(Relayed(context).get(), *request, response);
  }

  grpc::Status GetKey(grpc::ServerContext* context, const v1::GetKeyRequest* request,
                      v1::KeyValue* response) override {
    return stub_.GetKey(Relayed(context).get(), *request, response);
  }

  grpc::Status AddToKey(grpc::ServerContext* context, const v1::AddToKeyRequest* request,
                        v1::KeyValue* response) override {
    return stub_.AddToKey(Relayed(context).get(), *request, response);
  }

 private:
  // A context for the relayed call, which has the rank's deadline and is cancelled with the rank's
  // call.
  static std::unique_ptr<grpc::ClientContext> Relayed(grpc::ServerContext* context) {
    return grpc::ClientContext::FromServerContext(*context);
  }

  v1::RendezvousService::Stub stub_;
};

}  // namespace

struct RankServer::Parts {
  Parts(const std::shared_ptr<grpc::Channel>& coordinator, Handler& handler)
      : ranks(handler), relay(coordinator) {}

  RankService ranks;
  RendezvousRelay relay;
  std::unique_ptr<grpc::Server> server;
};

RankServer::RankServer(const std::shared_ptr<grpc::Channel>& coordinator, Handler& handler)
    : parts_(std::make_unique<Parts>(coordinator, handler)) {
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.RegisterService(&parts_->ranks);
  builder.RegisterService(&parts_->relay);
  parts_->server = builder.BuildAndStart();
}

RankServer::~RankServer() { parts_->server->Shutdown(absl::ToChronoTime(absl::Now())); }

absl::StatusOr<File> RankServer::Connect() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket pair");
  }
  grpc::AddInsecureChannelFromFd(parts_->server.get(), ends[0]);
  return File(ends[1], "a rank's socket");
}

}  // namespace lockstep
