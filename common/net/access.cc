#include "common/net/access.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/net/address.h"
#include "common/net/lease.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/client_interceptor.h"

namespace lockstep {
namespace {

namespace hooks = grpc::experimental;

// Adds the token to each call. gRPC's own call credentials would refuse a loopback connection that
// has no TLS.
class Bearer final : public hooks::Interceptor {
 public:
  explicit Bearer(const std::string& header) : header_(header) {}

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(hooks::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA))
      batch->GetSendInitialMetadata()->emplace("authorization", header_);
    batch->Proceed();
  }

 private:
  const std::string& header_;
};

class Bearers final : public hooks::ClientInterceptorFactoryInterface {
 public:
  explicit Bearers(const std::string& secret) : header_("Bearer " + secret) {}

  hooks::Interceptor* CreateClientInterceptor(hooks::ClientRpcInfo*) override {
    return new Bearer(header_);
  }

 private:
  const std::string header_;
};

absl::StatusOr<std::string> AsSecret(std::string_view source, std::string_view text) {
  constexpr size_t kLeastBytes = 32;
  constexpr size_t kMostBytes = 1024;
  text = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (text.size() >= kLeastBytes && text.size() <= kMostBytes &&
      std::ranges::all_of(text, absl::ascii_isgraph))
    return std::string(text);
  return BadInput(source, " holds no token; it should have the secret alone, which is ",
                  kLeastBytes, " to ", kMostBytes, " visible ASCII characters");
}

bool HasTls(const Access& access) { return access.tls || !access.tls_ca.empty(); }

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const Access& access) {
  if (!HasTls(access)) {
    if (!access.tls_server_name.empty())
      return BadInput("--tls-server-name needs --tls-ca FILE or --tls");
    return grpc::InsecureChannelCredentials();
  }
  grpc::SslCredentialsOptions options;
  if (!access.tls_ca.empty()) {
    const absl::StatusOr<std::string> roots = ReadFile(access.tls_ca, 16 << 20);
    if (!roots.ok()) return BadInput("--tls-ca: ", roots.status().message());
    if (!absl::StrContains(*roots, "-----BEGIN CERTIFICATE-----"))
      return BadInput("--tls-ca: ", access.tls_ca, " holds no certificate in PEM form");
    options.pem_root_certs = *roots;
  }
  return grpc::SslCredentials(options);
}

grpc::ChannelArguments Arguments(const Access& access, absl::Duration lease) {
  const auto half_lease = static_cast<int>(absl::ToInt64Milliseconds(kDefaultLease / 2));
  const auto silence = static_cast<int>(absl::ToInt64Milliseconds(std::max(lease, kDefaultLease)));
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, half_lease);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, silence);
  arguments.SetInt("grpc.http2.ping_timeout_ms", silence);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 300);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC uses this value as the time limit of a connection attempt.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, half_lease);
  // A cluster's `http_proxy` leads to the internet, not to its coordinator.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (!access.tls_server_name.empty()) arguments.SetSslTargetNameOverride(access.tls_server_name);
  return arguments;
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const Access& access,
                                                           absl::Duration lease) {
  if (!absl::StrContains(access.coordinator, ':'))
    return BadInput("the coordinator's address is ", access.coordinator, "; give HOST:PORT");
  ASSIGN_OR_RETURN(const auto credentials, Credentials(access));
  std::vector<std::unique_ptr<hooks::ClientInterceptorFactoryInterface>> interceptors;
  if (!access.token_file.empty() || !access.token.empty()) {
    ASSIGN_OR_RETURN(const std::string secret, access.token_file.empty()
                                                   ? AsSecret("LOCKSTEP_TOKEN", access.token)
                                                   : ReadTokenFile(access.token_file));
    if (!HasTls(access) && !access.insecure && !IsLocalAddress(access.coordinator)) {
      return BadInput("the token would cross the network unencrypted; give --tls-ca FILE or ",
                      "--tls, or else --insecure");
    }
    interceptors.push_back(std::make_unique<Bearers>(secret));
  }
  return hooks::CreateCustomChannelWithInterceptors(
      access.coordinator, credentials, Arguments(access, lease), std::move(interceptors));
}

std::string ExplainUnreachable(const Access& access, std::string_view reason) {
  const auto says = [&](const char* words) { return absl::StrContainsIgnoreCase(reason, words); };
  const char* advice = "";
  if (says("WRONG_VERSION_NUMBER") || says("wrong version number")) {
    advice = "; it seems to have no TLS, so leave out --tls-ca and --tls";
  } else if (says("not in peer certificate") || says("Hostname Verification")) {
    advice = "; use a name that its certificate has, or give one as --tls-server-name";
  } else if (says("certificate verify failed") || says("CERTIFICATE_VERIFY_FAILED")) {
    advice = "; its certificate has expired, or is not from the authority of --tls-ca";
  } else if (!HasTls(access) && (says("Socket closed") || says("reset by peer"))) {
    advice = "; if it has TLS, give --tls-ca FILE or --tls";
  }
  return absl::StrCat("cannot reach the coordinator at ", access.coordinator, ": ", reason, advice);
}

absl::StatusOr<std::string> ReadTokenFile(const Path& path) {
  const absl::StatusOr<std::string> text = ReadFile(path, 1 << 16);
  if (!text.ok()) return BadInput("the token file: ", text.status().message());
  return AsSecret(path.string(), *text);
}

}  // namespace lockstep
