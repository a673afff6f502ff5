// How clients and workers reach their coordinator, and prove who they are.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/io/file.h"
#include "grpcpp/channel.h"

namespace lockstep {

// The values of the flags with the same names.
struct Access {
  std::string coordinator;
  bool tls = false;
  std::string tls_ca;
  std::string tls_server_name;
  std::string token_file;
  // The secret in the environment variable LOCKSTEP_TOKEN.
  std::string token;
  bool insecure = false;
};

// Opens a connection that shares no socket with another. It sends the token with each call, notices
// a silent peer and reconnects promptly. Returns InvalidArgument if the settings are wrong, or
// would send the token over the network unencrypted.
//
// The connection outlasts a silence as long as `lease`, or the default lease if that is longer.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Access& access,
                                                           absl::Duration lease = {});

// Turns gRPC's `reason` why the coordinator is unreachable into a message for the user. If the
// reason points at TLS, the message says which flag to change.
std::string ExplainUnreachable(const Access& access, std::string_view reason);

// Returns the secret in a file, without the whitespace around it.
absl::StatusOr<std::string> ReadTokenFile(const Path& path);

}  // namespace lockstep
