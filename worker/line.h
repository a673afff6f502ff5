#pragma once

#include <set>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "common/net/rpc.h"

namespace lockstep {

// Calls to the coordinator that wait out its absence, until the line is hung up. Thread-safe.
class Line {
 public:
  // Repeats `call` while it fails for a passing reason. Cancelled once the line is hung up.
  absl::Status Persist(absl::FunctionRef<absl::Status(grpc::ClientContext&)> call);

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(Stub& stub,
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    Response response;
    const absl::Status status = Persist([&](grpc::ClientContext& context) {
      return FromRpc((stub.*method)(&context, request, &response));
    });
    if (!status.ok()) return status;
    return response;
  }

  // Ends the calls that are under way, and all later ones.
  void HangUp();
  // Says whether that happened in time.
  bool AwaitHangUp(absl::Duration timeout);

 private:
  absl::Mutex mutex_;
  bool is_hung_up_ = false;
  std::set<grpc::ClientContext*> calls_;
};

}  // namespace lockstep
