// Accounts for the time of the thread that trains.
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

enum Effort : uint8_t { kCompute, kCommunication, kData, kWaiting };

// Seconds, by Effort.
using Efforts = std::array<double, 4>;

// A sequence of pieces of work, each of which lasts until the next begins.
class Timeline {
 public:
  virtual ~Timeline() = default;

  // `collective` is empty unless the piece waits for other ranks.
  virtual void Begin(Effort effort, std::string_view collective) noexcept = 0;
  // The time since the last call.
  virtual Efforts Take() = 0;
};

// Sends this thread's spans to a timeline, or with null to the host's clock. Returns the one
// before.
Timeline* UseTimeline(Timeline* timeline);

// While one exists, its thread's time goes to its effort, but for that of spans within it. Time
// outside all of them is compute. A profile shows it by its name.
class Span {
 public:
  Span(Effort effort, std::string_view name, std::string collective = "");
  Span(const Span&) = delete;
  ~Span();

 private:
  friend Efforts TakeEfforts();

  // Begins a piece of the innermost span.
  static void Resume();

  Effort effort_;
  std::string collective_;
  const Span* outer_;
  std::unique_ptr<at::RecordFunction> record_;
};

// This thread's time since the last call.
Efforts TakeEfforts();

}  // namespace lockstep
