#include "common/daemon/chore.h"

#include <utility>

namespace lockstep {

Chore::Chore(absl::Duration period, std::function<void()> work)
    : thread_([this, period, work = std::move(work)] {
        const auto is_due = [&] { return is_stopping_ || asked_ > answered_; };
        for (int64_t seen = 0;; work()) {
          const absl::MutexLock lock(mutex_);
          answered_ = seen;
          mutex_.AwaitWithTimeout(absl::Condition(&is_due), period);
          if (is_stopping_) return;
          seen = asked_;
        }
      }) {}

Chore::~Chore() {
  const absl::MutexLock lock(mutex_);
  is_stopping_ = true;
}

void Chore::Wake() {
  const absl::MutexLock lock(mutex_);
  ++asked_;
}

void Chore::Await(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  const auto has_run = [&, turn = ++asked_] { return answered_ >= turn; };
  mutex_.AwaitWithTimeout(absl::Condition(&has_run), timeout);
}

}  // namespace lockstep
