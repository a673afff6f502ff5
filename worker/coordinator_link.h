#pragma once

#include <set>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "common/net/rpc.h"

namespace lockstep {

// Calls to the coordinator that wait out its absence, until the line is hung up. Thread-safe.
class CoordinatorLink {
 public:
  // Repeats `call` while it fails for a passing reason. Cancelled once the line is hung up.
  absl::Status Retry(absl::FunctionRef<absl::Status(grpc::ClientContext&)> call);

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

  // Ends the calls that are under way, and all later ones.
  void Close();
  // Says whether that happened in time.
  bool AwaitClose(absl::Duration timeout);

 private:
  absl::Mutex mutex_;
  bool is_closed_ = false;
  std::set<grpc::ClientContext*> calls_;
};

}  // namespace lockstep
