// Puts the gate before the handler of an RPC.
#pragma once

#include <string_view>
#include <type_traits>

#include "absl/strings/match.h"
#include "common/net/rpc.h"
#include "coordinator/api/access_control.h"
#include "grpcpp/server_context.h"

namespace lockstep {

// The secret in the value of an Authorization header; empty if it has none.
inline std::string_view BearerOf(std::string_view header) {
  constexpr std::string_view kScheme = "Bearer ";
  return absl::StartsWithIgnoreCase(header, kScheme) ? header.substr(kScheme.size()) : "";
}

inline absl::StatusOr<Caller> Admit(Gate& gate, const grpc::ServerContextBase& context,
                                    Right right) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return gate.Admit("", right);
  return gate.Admit(BearerOf({found->second.data(), found->second.size()}), right);
}

// Ends a call with what `handle(caller)` returns, which is a status or the response.
template <typename Response, typename Handler>
grpc::Status Serve(Gate& gate, const grpc::ServerContext* context, Right right, Response* response,
                   Handler handle) {
  const absl::StatusOr<Caller> caller = Admit(gate, *context, right);
  if (!caller.ok()) return ToRpc(caller.status());
  if constexpr (std::is_same_v<decltype(handle(*caller)), absl::Status>) {
    return ToRpc(handle(*caller));
  } else {
    return Reply<Response>(handle(*caller), response);
  }
}

}  // namespace lockstep
