#include "worker/engine/comm/timed_scope.h"

#include <ATen/record_function.h>

#include <chrono>
#include <utility>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

class HostTimeline final : public Timeline {
 public:
  void Begin(TimeCategory category, std::string_view /*collective*/) noexcept override {
    const Clock::time_point now = Clock::now();
    seconds_[std::exchange(current_, category)] +=
        std::chrono::duration<double>(now - std::exchange(since_, now)).count();
  }

  TimeBreakdown Take() override { return std::exchange(seconds_, {}); }

 private:
  TimeCategory current_ = kCompute;
  Clock::time_point since_ = Clock::now();
  TimeBreakdown seconds_ = {};
};

thread_local HostTimeline host_timeline;
thread_local Timeline* chosen_timeline = nullptr;
thread_local const TimedScope* innermost = nullptr;

Timeline& CurrentTimeline() {
  return chosen_timeline != nullptr ? *chosen_timeline : host_timeline;
}

}  // namespace

Timeline* UseTimeline(Timeline* timeline) { return std::exchange(chosen_timeline, timeline); }

TimedScope::TimedScope(TimeCategory category, std::string_view name, std::string collective)
    : category_(category),
      collective_(std::move(collective)),
      outer_(std::exchange(innermost, this)) {
  Resume();
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    record_ = std::make_unique<at::RecordFunction>(*std::move(callbacks));
    record_->before(name);
  }
}

TimedScope::~TimedScope() {
  innermost = outer_;
  if (!collective_.empty() || category_ != (outer_ == nullptr ? kCompute : outer_->category_))
    Resume();
}

void TimedScope::Resume() {
  if (innermost == nullptr) return CurrentTimeline().Begin(kCompute, "");
  CurrentTimeline().Begin(innermost->category_, innermost->collective_);
}

TimeBreakdown TakeTimeBreakdown() {
  TimedScope::Resume();
  return CurrentTimeline().Take();
}

}  // namespace lockstep
