#include "worker/engine/comm/device_timeline.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace lockstep {

using Clock = std::chrono::steady_clock;

void DeviceTimeline::Begin(TimeCategory category, std::string_view collective) noexcept {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) spare_.emplace_back(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
  try {
    spare_.back().record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  } catch (const c10::Error&) {
    // Only a sticky device error fails this call, so the next operator will report it.
    return;
  }
  if (intervals_.size() <= 1) since_ = Clock::now();
  intervals_.push_back({std::move(spare_.back()), category, std::string(collective)});
  spare_.pop_back();
}

void DeviceTimeline::CatchUp() {
  while (intervals_.size() > 1 && intervals_[1].start.query()) {
    seconds_[intervals_[0].category] += intervals_[0].start.elapsedTime(intervals_[1].start) / 1000;
    spare_.push_back(std::move(intervals_[0].start));
    intervals_.pop_front();
    since_ = Clock::now();
  }
}

TimeBreakdown DeviceTimeline::Take() {
  const std::lock_guard lock(mutex_);
  CatchUp();
  return std::exchange(seconds_, {});
}

void DeviceTimeline::Correct(Activity::State& state) {
  const std::lock_guard lock(mutex_);
  try {
    // Without the guard, a thread's first CUDA call would create a context on device 0.
    const c10::DeviceGuard guard(device_);
    CatchUp();
  } catch (const c10::Error&) {
    // The training thread will meet the same error, and report it.
    return;
  }
  if (intervals_.size() <= 1) return;
  state.collective = intervals_[0].collective;
  if (state.collective.empty())
    state.device_busy_seconds = std::chrono::duration<double>(Clock::now() - since_).count();
}

}  // namespace lockstep
