#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

// What a rank is doing. The training thread keeps it up to date, and another thread reads it to
// detect and explain a stall. Thread-safe.
class Activity {
 public:
  struct State {
    int step = 0;
    // A counter that rises whenever the rank makes progress. It is negative while no deadline
    // applies.
    int64_t progress = -1;
    // The collective that the rank is waiting for, or empty if there is none.
    std::string collective;
    // How long the rank's GPU has been in one piece of work that needs no other rank.
    double device_busy_seconds = 0;
  };

  // While this object lives, the state names `collective` as the one that the rank is waiting for.
  // `activity` may be null.
  class Waiting {
   public:
    Waiting(Activity* activity, std::string collective) : activity_(activity) {
      if (activity_ != nullptr) outer_ = activity_->Exchange(std::move(collective));
    }
    Waiting(const Waiting&) = delete;
    ~Waiting() {
      if (activity_ != nullptr) activity_->Exchange(std::move(outer_));
    }

   private:
    Activity* activity_;
    std::string outer_;
  };

  // Records that the rank has made progress, and is in `step`.
  void Advance(int step) {
    const std::lock_guard lock(mutex_);
    state_.step = step;
    state_.progress = ++count_;
  }

  // Suspends the deadline for progress until the next call of Advance.
  void LiftDeadline() {
    const std::lock_guard lock(mutex_);
    state_.progress = -1;
  }

  // A GPU runs behind the host that queues its work. From this call on, `state()` passes the host's
  // state through `correct`, which changes it to describe the GPU.
  void FollowDevice(std::function<void(State&)> correct) {
    const std::lock_guard lock(mutex_);
    correct_ = std::move(correct);
  }

  State state() const {
    std::unique_lock lock(mutex_);
    State state = state_;
    const std::function<void(State&)> correct = correct_;
    lock.unlock();
    if (correct) correct(state);
    return state;
  }

 private:
  std::string Exchange(std::string collective) {
    const std::lock_guard lock(mutex_);
    return std::exchange(state_.collective, std::move(collective));
  }

  mutable std::mutex mutex_;
  State state_;
  std::function<void(State&)> correct_;
  int64_t count_ = 0;
};

}  // namespace lockstep
