#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "grpcpp/channel.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// The gRPC server that one attempt's ranks call. It hands RankService calls to a Handler, and
// relays rendezvous calls to the coordinator. It listens on no address: each rank inherits one end
// of a socket pair.
class RankServer {
 public:
  // The methods of the RankService. They are called on the server's threads.
  class Handler {
   public:
    virtual ~Handler() = default;
    virtual absl::StatusOr<v1::SendReportResponse> TakeReport(int rank, v1::Report report) = 0;
    virtual void TakeHeartbeat(const v1::Position& position) = 0;
    virtual absl::StatusOr<v1::LocalFile> FetchShard(const v1::FetchShardRequest& request) = 0;
  };

  RankServer(const std::shared_ptr<grpc::Channel>& coordinator, Handler& handler);
  // Waits for calls in progress.
  ~RankServer();

  // Returns a rank's end of a new connection.
  absl::StatusOr<File> Connect();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
