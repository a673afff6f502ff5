#include "worker/line.h"

namespace lockstep {

absl::Status Line::Persist(absl::FunctionRef<absl::Status(grpc::ClientContext&)> call) {
  do {
    grpc::ClientContext context;
    context.set_wait_for_ready(true);
    {
      const absl::MutexLock lock(mutex_);
      if (is_hung_up_) break;
      calls_.insert(&context);
    }
    absl::Status status = call(context);
    const absl::MutexLock lock(mutex_);
    calls_.erase(&context);
    if (!IsPassing(status)) return status;
  } while (!AwaitHangUp(absl::Milliseconds(50)));
  return absl::CancelledError("stopped");
}

void Line::HangUp() {
  const absl::MutexLock lock(mutex_);
  is_hung_up_ = true;
  for (grpc::ClientContext* context : calls_) context->TryCancel();
}

bool Line::AwaitHangUp(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&is_hung_up_), timeout);
}

}  // namespace lockstep
