#include "worker/outbox.h"

#include "absl/strings/str_cat.h"
#include "common/spec/failure.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep {
namespace {

constexpr size_t kMaxQueuedBytes = kMaxMessageBytes / 8;
// Each report costs the coordinator a durable write. This pause lets several short steps share one.
constexpr absl::Duration kPause = absl::Milliseconds(50);

}  // namespace

Outbox::Outbox(const std::shared_ptr<grpc::Channel>& coordinator, v1::ReportAttemptRequest envelope,
               std::function<void()> on_refusal)
    : on_refusal_(std::move(on_refusal)),
      thread_(&Outbox::Deliver, this, coordinator, std::move(envelope)) {}

Outbox::~Outbox() {
  Close();
  thread_.join();
}

void Outbox::Add(const v1::Report& report) {
  const auto has_room = [this] { return is_closed_ || queued_bytes_ < kMaxQueuedBytes; };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_room));
  if (is_closed_) return;
  queued_.MergeFrom(report);
  queued_bytes_ += report.ByteSizeLong();
}

void Outbox::Add(const v1::Failure& failure) {
  v1::Report report;
  *report.add_failures() = failure;
  Add(report);
}

void Outbox::Close() {
  link_.Close();
  const absl::MutexLock lock(mutex_);
  is_closed_ = true;
}

void Outbox::Deliver(const std::shared_ptr<grpc::Channel>& coordinator,
                     v1::ReportAttemptRequest request) {
  v1::WorkerService::Stub stub(coordinator);
  const auto send = [&] {
    return link_.Call(stub, &v1::WorkerService::Stub::ReportAttempt, request).status();
  };
  for (v1::Report& report = *request.mutable_report(); !report.released();) {
    {
      const auto has_news = [this] { return is_closed_ || queued_bytes_ > 0; };
      const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      if (is_closed_) return;
      report = std::exchange(queued_, {});
      queued_bytes_ = 0;
    }
    request.set_sequence(request.sequence() + 1);
    if (const absl::Status sent = send(); !sent.ok()) {
      on_refusal_();
      // The refused report leaves a gap in the sequence, which keeps the coordinator from accepting
      // any later one.
      const bool released = report.released();
      report.Clear();
      report.set_released(released);
      *report.add_failures() =
          MakeFailure(v1::Failure::PERMANENT, absl::StrCat("cannot report: ", sent.message()));
      request.set_sequence(request.sequence() + 1);
      send().IgnoreError();
    }
    const auto is_urgent = [&] {
      return is_closed_ || queued_.released() || !queued_.parts().empty() ||
             !queued_.failures().empty();
    };
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&is_urgent), kPause);
  }
  // The last report is repeated, because a coordinator that failed to store it and then restarted
  // must get it again.
  while (!link_.AwaitClose(absl::Seconds(1))) send().IgnoreError();
}

}  // namespace lockstep
