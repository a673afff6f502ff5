#include "common/rpc.h"

#include "common/lease.h"
#include "grpcpp/create_channel.h"

namespace lockstep {

std::shared_ptr<grpc::Channel> Dial(const std::string& address) {
  const auto half_lease = static_cast<int>(absl::ToInt64Milliseconds(kDefaultLease / 2));
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, half_lease);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * half_lease);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 2 * half_lease);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 300);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC uses this value as the time limit of a connection attempt.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, half_lease);
  // A cluster's `http_proxy` leads to the internet, not to its coordinator.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace lockstep
