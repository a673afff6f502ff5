#include "worker/engine/worker_link.h"

#include <stdexcept>

#include "common/net/rpc.h"
#include "common/status.h"
#include "grpcpp/create_channel_posix.h"
#include "lockstep/v1/rank.grpc.pb.h"
#include "lockstep/v1/rendezvous_service.grpc.pb.h"

namespace lockstep {
namespace {

using Rendezvous = v1::RendezvousService::Stub;

constexpr int kSocketDescriptor = 3;
// The worker holds a rank back while its coordinator is slow, and kills it if that is gone.
constexpr absl::Duration kNoLimit = absl::Hours(24 * 365);

std::shared_ptr<grpc::Channel> ChannelOverSocket() {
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
  std::shared_ptr<grpc::Channel> channel = ChannelOverSocket();
  v1::RankService::Stub rank{channel};
  Rendezvous rendezvous{channel};
};

WorkerLink::WorkerLink(std::string attempt_id, int rank)
    : attempt_id_(std::move(attempt_id)), rank_(rank), stubs_(std::make_unique<Stubs>()) {}

WorkerLink::~WorkerLink() = default;

absl::StatusOr<bool> WorkerLink::Report(const v1::Report& report) {
  v1::SendReportRequest request;
  request.set_rank(rank_);
  *request.mutable_report() = report;
  ASSIGN_OR_RETURN(const v1::SendReportResponse response,
                   Call(stubs_->rank, &v1::RankService::Stub::SendReport, request, kNoLimit));
  return response.pause();
}

absl::StatusOr<std::string> WorkerLink::FetchShard(int shard, const std::vector<int64_t>& blocks) {
  v1::FetchShardRequest request;
  request.set_shard(shard);
  request.mutable_blocks()->Assign(blocks.begin(), blocks.end());
  ASSIGN_OR_RETURN(const v1::LocalFile file,
                   Call(stubs_->rank, &v1::RankService::Stub::FetchShard, request, kNoLimit));
  return file.location();
}

void WorkerLink::SendHeartbeats(const Activity& activity) {
  for (;; absl::SleepFor(absl::Milliseconds(200))) {
    const Activity::State state = activity.state();
    v1::SendPulseRequest request;
    v1::Position& position = *request.mutable_position();
    position.set_rank(rank_);
    position.set_step(state.step);
    if (state.progress >= 0) position.set_progress(state.progress);
    position.set_collective(state.collective);
    position.set_checkpoint_bytes(checkpoint_bytes_);
    position.set_gpu_busy_seconds(state.device_busy_seconds);
    Call(stubs_->rank, &v1::RankService::Stub::SendPulse, request).IgnoreError();
  }
}

SharedKeys WorkerLink::Keys() {
  const auto set = [this](const std::string& key, const std::string& value) {
    auto request = About<v1::SetKeyRequest>(attempt_id_, key);
    request.set_value(value);
    OrThrow(Call(stubs_->rendezvous, &Rendezvous::SetKey, request));
  };
  const auto find = [this](int wait_milliseconds,
                           const std::string& key) -> std::optional<std::string> {
    auto request = About<v1::GetKeyRequest>(attempt_id_, key);
    request.set_wait_milliseconds(wait_milliseconds);
    absl::StatusOr<v1::KeyValue> found = Call(stubs_->rendezvous, &Rendezvous::GetKey, request);
    if (absl::IsNotFound(found.status())) return std::nullopt;
    return OrThrow(std::move(found)).value();
  };
  const auto add = [this](const std::string& key, int64_t amount) -> int64_t {
    auto request = About<v1::AddToKeyRequest>(attempt_id_, key);
    request.set_amount(amount);
    return std::stoll(OrThrow(Call(stubs_->rendezvous, &Rendezvous::AddToKey, request)).value());
  };
  return {set, std::bind_front(find, 1000), add,
          [find](const std::string& key) { return find(0, key).has_value(); }};
}

}  // namespace lockstep
