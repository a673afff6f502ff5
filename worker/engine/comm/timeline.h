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
#include "worker/engine/comm/span.h"

namespace lockstep {

// Where a GPU stands in the work that the host has queued for it, and where its time went. Events
// on the compute stream divide that work into intervals. Thread-safe.
class DeviceTimeline final : public Timeline {
 public:
  explicit DeviceTimeline(c10::Device device) : device_(device) {}

  void Begin(Effort effort, std::string_view collective) noexcept override;
  // Returns the times of the intervals that the device has finished since the last call.
  Efforts Take() override;

  // For Activity::FollowDevice. A device with nothing left to do leaves the state as it is.
  void Correct(Activity::State& state);

 private:
  struct Interval {
    c10::Event start;
    Effort effort;
    std::string collective;
  };

  // Drops the intervals that are finished, so that the first is the one that the device is in.
  void CatchUp();

  c10::Device device_;
  std::mutex mutex_;
  std::deque<Interval> intervals_;
  // When the device was first seen in the first interval, with work behind it.
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::vector<c10::Event> spare_;
  Efforts seconds_ = {};
};

}  // namespace lockstep
