#include "worker/engine/comm/span.h"

#include <ATen/record_function.h>

#include <chrono>
#include <utility>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

class HostTimeline final : public Timeline {
 public:
  void Begin(Effort effort, std::string_view /*collective*/) noexcept override {
    const Clock::time_point now = Clock::now();
    seconds_[std::exchange(current_, effort)] +=
        std::chrono::duration<double>(now - std::exchange(since_, now)).count();
  }

  Efforts Take() override { return std::exchange(seconds_, {}); }

 private:
  Effort current_ = kCompute;
  Clock::time_point since_ = Clock::now();
  Efforts seconds_ = {};
};

thread_local HostTimeline host_timeline;
thread_local Timeline* chosen_timeline = nullptr;
thread_local const Span* innermost = nullptr;

Timeline& CurrentTimeline() {
  return chosen_timeline != nullptr ? *chosen_timeline : host_timeline;
}

}  // namespace

Timeline* UseTimeline(Timeline* timeline) { return std::exchange(chosen_timeline, timeline); }

Span::Span(Effort effort, std::string_view name, std::string collective)
    : effort_(effort), collective_(std::move(collective)), outer_(std::exchange(innermost, this)) {
  Resume();
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    record_ = std::make_unique<at::RecordFunction>(*std::move(callbacks));
    record_->before(name);
  }
}

Span::~Span() {
  innermost = outer_;
  if (!collective_.empty() || effort_ != (outer_ == nullptr ? kCompute : outer_->effort_)) Resume();
}

void Span::Resume() {
  if (innermost == nullptr) return CurrentTimeline().Begin(kCompute, "");
  CurrentTimeline().Begin(innermost->effort_, innermost->collective_);
}

Efforts TakeEfforts() {
  Span::Resume();
  return CurrentTimeline().Take();
}

}  // namespace lockstep
