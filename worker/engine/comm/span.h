// Accounts for the time of the thread that trains.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

namespace at {
struct RecordFunction;
}  // namespace at

namespace lockstep {

enum Effort : uint8_t { kCompute, kCommunication, kData, kWaiting };

// While one exists, its thread's time goes to its effort, but for that of spans within it. Time
// outside all of them is compute. A profile shows it by its name.
class Span {
 public:
  Span(Effort effort, std::string_view name);
  Span(const Span&) = delete;
  ~Span();

 private:
  Effort outer_;
  std::unique_ptr<at::RecordFunction> record_;
};

// By Effort, this thread's seconds since the last call.
std::array<double, 4> TakeEfforts();

}  // namespace lockstep
