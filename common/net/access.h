// How clients and workers reach their coordinator, and prove who they are.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "grpcpp/channel.h"

namespace lockstep {

// As the flags of the same names give it.
struct Access {
  std::string coordinator;
  bool tls = false;
  std::string tls_ca;
  std::string tls_server_name;
  std::string token_file;
  // From LOCKSTEP_TOKEN.
  std::string token;
  bool insecure = false;
};

// A connection of its own, which sends the token with each call, notices a silent peer and
// reconnects promptly. InvalidArgument if the settings are wrong, or would expose the token.
absl::StatusOr<std::shared_ptr<grpc::Channel>> Dial(const Access& access);

// gRPC's reason why the coordinator is out of reach, with what to change if it tells of TLS.
std::string ExplainUnreachable(const Access& access, std::string_view reason);

// The secret in a file, without the space around it.
absl::StatusOr<std::string> ReadTokenFile(const Path& path);

}  // namespace lockstep
