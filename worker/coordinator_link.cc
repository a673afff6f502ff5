#include "worker/coordinator_link.h"

namespace lockstep {

absl::Status CoordinatorLink::Retry(absl::FunctionRef<absl::Status(grpc::ClientContext&)> call) {
  do {
    grpc::ClientContext rpc;
    rpc.set_wait_for_ready(true);
    {
      const absl::MutexLock lock(mutex_);
      if (is_closed_) break;
      calls_.insert(&rpc);
    }
    absl::Status status = call(rpc);
    const absl::MutexLock lock(mutex_);
    calls_.erase(&rpc);
    if (!IsTransient(status)) return status;
  } while (!AwaitClose(absl::Milliseconds(50)));
  return absl::CancelledError("stopped");
}

void CoordinatorLink::Close() {
  const absl::MutexLock lock(mutex_);
  is_closed_ = true;
  for (grpc::ClientContext* rpc : calls_) rpc->TryCancel();
}

bool CoordinatorLink::AwaitClose(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&is_closed_), timeout);
}

}  // namespace lockstep
