#include "worker/engine/checkpoint/background_writer.h"

#include <algorithm>

namespace lockstep {

BackgroundWriter::~BackgroundWriter() {
  {
    const absl::MutexLock lock(mutex_);
    ending_ = true;
  }
  thread_.join();
}

void BackgroundWriter::Add(std::vector<Item> items, Write write) {
  copy_bytes_ = 1;
  for (Item& item : items) {
    for (ElementRange& range : item.share) {
      range.values =
          range.values.to(range.values.options().device(at::kCPU), /*non_blocking=*/false,
                          /*copy=*/true);
      copy_bytes_ += static_cast<int64_t>(range.values.nbytes());
    }
  }
  const absl::MutexLock lock(mutex_);
  copies_.push_back({std::move(items), std::move(write)});
}

absl::StatusOr<bool> BackgroundWriter::AwaitRoom(absl::Duration patience) {
  constexpr int64_t kMostBytes = 256 << 20;
  // Even a tiny snapshot costs several fsyncs, and a crash loses all that are still queued.
  constexpr int64_t kMostCopies = 4;
  return AwaitAtMost(std::clamp<int64_t>(kMostBytes / copy_bytes_, 1, kMostCopies) - 1, patience);
}

absl::StatusOr<bool> BackgroundWriter::AwaitIdle(absl::Duration patience) {
  return AwaitAtMost(0, patience);
}

absl::StatusOr<bool> BackgroundWriter::AwaitAtMost(int64_t copies, absl::Duration patience) {
  const auto is_reached = [&] { return std::ssize(copies_) <= copies || !failure_.ok(); };
  const absl::MutexLock lock(mutex_);
  const bool reached = mutex_.AwaitWithTimeout(absl::Condition(&is_reached), patience);
  if (!failure_.ok()) return failure_;
  return reached;
}

void BackgroundWriter::Work() {
  const auto has_work = [this] { return ending_ || !copies_.empty(); };
  for (absl::Status status; status.ok();) {
    const Copy* next = nullptr;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      if (ending_) return;
      next = &copies_.front();
    }
    status = next->write(next->items);
    const absl::MutexLock lock(mutex_);
    copies_.pop_front();
    failure_ = status;
  }
}

}  // namespace lockstep
