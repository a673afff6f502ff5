#pragma once

#include <set>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "common/net/rpc.h"

namespace lockstep {

// Makes calls to the coordinator, and retries them while it is unreachable, until the link is
// closed. Thread-safe.
class CoordinatorLink {
 public:
  // Repeats `call` for as long as it fails with a transient error. Returns Cancelled once the link
  // is closed.
  absl::Status Retry(absl::FunctionRef<absl::Status(grpc::ClientContext&)> call);

  // Makes a unary call under Retry().
  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(Stub& stub,
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    Response response;
    const absl::Status status = Retry([&](grpc::ClientContext& rpc) {
      return FromRpc((stub.*method)(&rpc, request, &response));
    });
    if (!status.ok()) return status;
    return response;
  }

  // Cancels the calls that are under way, and all later ones.
  void Close();
  // Waits at most `timeout` for the link to be closed, and returns whether it is.
  bool AwaitClose(absl::Duration timeout);

 private:
  absl::Mutex mutex_;
  bool is_closed_ = false;
  std::set<grpc::ClientContext*> calls_;
};

}  // namespace lockstep
