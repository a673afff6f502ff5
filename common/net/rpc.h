// The gRPC settings and conversions that all programs share.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "common/text.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace lockstep {

inline constexpr int kMaxMessageBytes = 64 << 20;

inline absl::Status FromRpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

inline grpc::Status ToRpc(const absl::Status& status) {
  // The message travels in a header, and peers refuse headers over 8 KiB.
  return {static_cast<grpc::StatusCode>(status.code()), Shortened(status.message(), 2000)};
}

// Whether an error is transient: the call may have failed only because the coordinator was
// unreachable. That includes Cancelled, since a coordinator that shuts down cancels its calls.
inline bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

// Ends a unary handler with `result`.
template <typename Response>
grpc::Status Reply(absl::StatusOr<Response> result, Response* response) {
  if (!result.ok()) return ToRpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

// Makes a unary call with a deadline.
template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> Call(Stub& stub,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request, absl::Duration timeout = absl::Seconds(60)) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  Response response;
  const grpc::Status status = (stub.*method)(&context, request, &response);
  if (!status.ok()) return FromRpc(status);
  return response;
}

}  // namespace lockstep
