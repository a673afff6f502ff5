// Checks the token of a gRPC call before its handler runs.
#pragma once

#include <string_view>
#include <type_traits>

#include "absl/strings/match.h"
#include "common/net/rpc.h"
#include "coordinator/api/access_control.h"
#include "grpcpp/server_context.h"

namespace lockstep {

// Returns the secret in a Bearer Authorization header, or "" if it has none.
inline std::string_view BearerOf(std::string_view header) {
  constexpr std::string_view kScheme = "Bearer ";
  return absl::StartsWithIgnoreCase(header, kScheme) ? header.substr(kScheme.size()) : "";
}

inline absl::StatusOr<Caller> Authorize(AccessControl& access,
                                        const grpc::ServerContextBase& context,
                                        Permission permission) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return access.Authorize("", permission);
  return access.Authorize(BearerOf({found->second.data(), found->second.size()}), permission);
}

// Authorizes a call, and ends it with what `handle(caller)` returns: a status, or the response.
template <typename Response, typename Handler>
grpc::Status Serve(AccessControl& access, const grpc::ServerContext* context, Permission permission,
                   Response* response, Handler handle) {
  const absl::StatusOr<Caller> caller = Authorize(access, *context, permission);
  if (!caller.ok()) return ToRpc(caller.status());
  if constexpr (std::is_same_v<decltype(handle(*caller)), absl::Status>) {
    return ToRpc(handle(*caller));
  } else {
    return Reply<Response>(handle(*caller), response);
  }
}

}  // namespace lockstep
