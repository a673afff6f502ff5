#include "worker/engine/worker_link.h"

#include <stdexcept>

#include "common/rpc.h"
#include "grpcpp/create_channel_posix.h"
#include "lockstep/v1/rank.grpc.pb.h"
#include "lockstep/v1/rendezvous_service.grpc.pb.h"

namespace lockstep {
namespace {

using Rendezvous = v1::RendezvousService::Stub;

constexpr int kSocketDescriptor = 3;

std::shared_ptr<grpc::Channel> OpenChannel() {
  grpc::ChannelArguments arguments;
  // An idle channel would close its socket, and this one cannot reconnect.
  arguments.SetInt(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, INT_MAX);
  return grpc::CreateCustomInsecureChannelFromFd("worker", kSocketDescriptor, arguments);
}

template <typename Request>
Request About(const std::string& attempt_id, const std::string& key) {
  Request request;
  request.set_attempt_id(attempt_id);
  request.set_key(key);
  return request;
}

template <typename Response>
Response OrThrow(absl::StatusOr<Response> response) {
  if (response.ok()) return *std::move(response);
  throw std::runtime_error("the rendezvous failed: " + std::string(response.status().message()));
}

}  // namespace

struct WorkerLink::Stubs {
  std::shared_ptr<grpc::Channel> channel = OpenChannel();
  v1::RankService::Stub rank{channel};
  Rendezvous rendezvous{channel};
};

WorkerLink::WorkerLink(std::string attempt_id, int rank)
    : attempt_id_(std::move(attempt_id)), rank_(rank), stubs_(std::make_unique<Stubs>()) {}

WorkerLink::~WorkerLink() = default;

absl::Status WorkerLink::Report(const v1::Report& report) {
  v1::SendReportRequest request;
  request.set_rank(rank_);
  *request.mutable_report() = report;
  // The worker holds a rank back while its coordinator is slow.
  return Call(stubs_->rank, &v1::RankService::Stub::SendReport, request, absl::Minutes(30))
      .status();
}

SharedKeys WorkerLink::Keys() {
  const auto set = [this](const std::string& key, const std::string& value) {
    auto request = About<v1::SetKeyRequest>(attempt_id_, key);
    request.set_value(value);
    OrThrow(Call(stubs_->rendezvous, &Rendezvous::SetKey, request));
  };
  const auto get = [this](const std::string& key) -> std::optional<std::string> {
    auto request = About<v1::GetKeyRequest>(attempt_id_, key);
    request.set_wait_milliseconds(1000);
    absl::StatusOr<v1::KeyValue> found = Call(stubs_->rendezvous, &Rendezvous::GetKey, request);
    if (absl::IsNotFound(found.status())) return std::nullopt;
    return OrThrow(std::move(found)).value();
  };
  const auto add = [this](const std::string& key, int64_t amount) -> int64_t {
    auto request = About<v1::AddToKeyRequest>(attempt_id_, key);
    request.set_amount(amount);
    return std::stoll(OrThrow(Call(stubs_->rendezvous, &Rendezvous::AddToKey, request)).value());
  };
  return {set, get, add};
}

}  // namespace lockstep
