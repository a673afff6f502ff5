#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "grpcpp/channel.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Serves one attempt's ranks: takes their reports, and passes their rendezvous calls to the
// coordinator. It listens nowhere; each rank inherits one end of a socket pair.
class RankServer {
 public:
  using ReportHandler = std::function<void(int rank, const v1::Report& report)>;

  // `on_report` is called on the server's threads.
  RankServer(const std::shared_ptr<grpc::Channel>& coordinator, ReportHandler on_report);
  // Waits for calls in progress.
  ~RankServer();

  // Returns a rank's end of a new connection.
  absl::StatusOr<File> Connect();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
