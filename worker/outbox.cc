#include "worker/outbox.h"

#include "common/digest.h"
#include "common/file_client.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep {
namespace {

constexpr size_t kMaxQueuedBytes = kMaxMessageBytes / 8;
// Each report is a durable write on the coordinator, so short steps share one.
constexpr absl::Duration kPause = absl::Milliseconds(50);

}  // namespace

Outbox::Outbox(std::shared_ptr<grpc::Channel> coordinator, v1::ReportAttemptRequest envelope,
               Path scratch, const std::atomic<bool>& stopped,
               std::function<void(const absl::Status&)> on_lost)
    : coordinator_(std::move(coordinator)),
      envelope_(std::move(envelope)),
      scratch_(std::move(scratch)),
      stopped_(stopped),
      on_lost_(std::move(on_lost)),
      thread_([this] { Deliver(); }) {}

Outbox::~Outbox() {
  v1::Report last;
  last.set_released(true);
  Add(last);
  thread_.join();
}

void Outbox::Add(const v1::Report& report) {
  const auto has_room = [this] { return queued_bytes_ < kMaxQueuedBytes; };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_room));
  queued_.MergeFrom(report);
  queued_bytes_ += report.ByteSizeLong();
}

void Outbox::Deliver() {
  v1::WorkerService::Stub stub(coordinator_);
  absl::Status delivered;
  for (v1::ReportAttemptRequest request = envelope_; !request.report().released();) {
    {
      const auto has_news = [this] { return queued_bytes_ > 0; };
      const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      *request.mutable_report() = std::exchange(queued_, {});
      queued_bytes_ = 0;
    }
    if (delivered.ok()) UploadShards(*request.mutable_report());
    // The coordinator may call the job finished as soon as it reads this report.
    if (request.report().released()) Remove(scratch_);
    if (!delivered.ok()) continue;
    delivered = Call(stub, &v1::WorkerService::Stub::ReportAttempt, request).status();
    if (!delivered.ok()) on_lost_(delivered);

    const auto is_last = [&] { return request.report().released() || queued_.released(); };
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&is_last), kPause);
  }
}

void Outbox::UploadShards(v1::Report& report) {
  FileClient files(coordinator_);
  const auto go_on = [this] {
    return stopped_ ? absl::CancelledError("stopped") : absl::OkStatus();
  };
  for (const v1::Checkpoint::Shard& shard : report.checkpoint().shards()) {
    absl::Status status = CheckDigest(shard.digest());
    if (status.ok()) status = files.Upload(scratch_ / shard.digest(), shard.digest(), go_on);
    if (status.ok()) continue;
    report.add_failures(ValidUtf8(Within("cannot store a checkpoint shard", status).message()));
    report.clear_checkpoint();
    return;
  }
}

}  // namespace lockstep
