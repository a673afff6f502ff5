#pragma once

#include <functional>
#include <utility>

#include "common/transfer/file_client.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/coordinator_link.h"
#include "worker/worker_context.h"

namespace lockstep {

// The connection over which one attempt or check moves files. Its calls outlast a restart of the
// coordinator and an outage of the object store. Thread-safe.
class StorageLink {
 public:
  using Stub = v1::WorkerService::Stub;

  // `on_outage` is told when the object store has been out of reach for some seconds.
  StorageLink(const WorkerContext& context, std::function<void(const absl::Status&)> on_outage)
      : stub_(context.transfers),
        files_(context.transfers, {.persist = std::bind_front(&CoordinatorLink::Retry, &link_),
                                   .is_wanted = [this] { return is_open(); },
                                   .patience = absl::Minutes(30),
                                   .on_outage = std::move(on_outage)}) {}

  FileClient& files() { return files_; }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    return link_.Call(stub_, method, request);
  }

  absl::Status ReportDamage(const v1::LocateFileRequest& source) {
    v1::ReportDamageRequest request;
    *request.mutable_source() = source;
    return Call(&Stub::ReportDamage, request).status();
  }

  CoordinatorLink& coordinator() { return link_; }

  // Cancels the transfers that are under way, and all later ones.
  void Close() { link_.Close(); }
  bool is_open() { return !link_.AwaitClose(absl::ZeroDuration()); }

 private:
  CoordinatorLink link_;
  Stub stub_;
  FileClient files_;
};

// Names an attempt in a worker's calls.
struct AttemptName {
  std::string lease_id;
  std::string attempt_id;

  template <typename Request>
  Request In() const {
    Request request;
    request.set_lease_id(lease_id);
    request.set_attempt_id(attempt_id);
    return request;
  }
};

}  // namespace lockstep
