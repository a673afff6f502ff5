#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <array>
#include <chrono>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "worker/engine/comm/activity.h"
#include "worker/engine/comm/timed_scope.h"

namespace lockstep {

// Tracks how far a GPU has come in the work that the host has queued, and how it spent its time.
// Events on the compute stream divide that work into intervals. Thread-safe.
class DeviceTimeline final : public Timeline {
 public:
  explicit DeviceTimeline(c10::Device device) : device_(device) {}

  void Begin(TimeCategory category, std::string_view collective) noexcept override;
  // Returns the times of the intervals that the device has finished since the last call.
  TimeBreakdown Take() override;

  // Changes `state` to describe what the GPU is doing, for Activity::FollowDevice. If the GPU has
  // no work left, the state stays as it is.
  void Correct(Activity::State& state);

 private:
  struct Interval {
    c10::Event start;
    TimeCategory category;
    std::string collective;
  };

  // Adds up and drops the finished intervals, so that the GPU is in the first one that is left.
  void CatchUp();

  c10::Device device_;
  std::mutex mutex_;
  std::deque<Interval> intervals_;
  // When the GPU was first seen in the first interval with more work queued behind it.
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::vector<c10::Event> spare_;
  TimeBreakdown seconds_ = {};
};

}  // namespace lockstep
