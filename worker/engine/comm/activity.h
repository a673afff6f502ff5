#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

// What a rank is doing, for a thread that watches it. Thread-safe.
class Activity {
 public:
  struct State {
    int step = 0;
    // Rises whenever the rank gets on. Negative while no deadline applies.
    int64_t progress = -1;
    // The collective that it waits for; empty if there is none.
    std::string collective;
    // For how long its device has been in one piece of its own work.
    double device_busy_seconds = 0;
  };

  // Names a collective for as long as the rank waits for it. `activity` may be null.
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

  void Advance(int step) {
    const std::lock_guard lock(mutex_);
    state_.step = step;
    state_.progress = ++count_;
  }

  // Until the next Advance.
  void LiftDeadline() {
    const std::lock_guard lock(mutex_);
    state_.progress = -1;
  }

  // A GPU lags behind the host. `correct` changes a state of the host's into that of the device.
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
