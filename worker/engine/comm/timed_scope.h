// Divides the training thread's time into compute, communication, data loading and waiting.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace at {
struct RecordFunction;
}  // namespace at

namespace lockstep {

enum TimeCategory : uint8_t { kCompute, kCommunication, kData, kWaiting };

// The seconds spent in each TimeCategory.
using TimeBreakdown = std::array<double, 4>;

// Measures a sequence of intervals, each of which lasts until the next one begins.
class Timeline {
 public:
  virtual ~Timeline() = default;

  // Begins an interval. `collective` names what it waits for, or is empty if it needs no other
  // rank.
  virtual void Begin(TimeCategory category, std::string_view collective) noexcept = 0;
  // Returns the time that was measured since the last call.
  virtual TimeBreakdown Take() = 0;
};

// Makes this thread's TimedScopes report to `timeline`, or to the host's clock if that is null.
// Returns the timeline that was in use before.
Timeline* UseTimeline(Timeline* timeline);

// While a TimedScope lives, its thread's time counts towards its category, except for the time in
// scopes nested within it. Time outside all scopes counts as compute. A profile shows the scope
// under `name`.
class TimedScope {
 public:
  TimedScope(TimeCategory category, std::string_view name, std::string collective = "");
  TimedScope(const TimedScope&) = delete;
  ~TimedScope();

 private:
  friend TimeBreakdown TakeTimeBreakdown();

  // Begins a new interval for the innermost scope.
  static void Resume();

  TimeCategory category_;
  std::string collective_;
  const TimedScope* outer_;
  std::unique_ptr<at::RecordFunction> record_;
};

// Returns how this thread has spent its time since the last call.
TimeBreakdown TakeTimeBreakdown();

}  // namespace lockstep
