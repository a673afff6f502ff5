// Checks of a job's numbers, with errors that name the field.

#pragma once

#include <cmath>
#include <string_view>

#include "common/status.h"

namespace lockstep {

inline constexpr int kMaxSteps = 1'000'000'000;

inline absl::Status CheckRange(std::string_view field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return BadInput(field, " is ", value, "; it must be from ", low, " to ", high);
}

inline absl::Status CheckBetween(std::string_view field, double value, double low, double high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return BadInput(field, " is ", value, "; it must be from ", low, " to ", high);
}

inline absl::Status CheckNotNegative(std::string_view field, double value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return BadInput(field, " is ", value, "; it must be a finite number, at least 0");
}

inline absl::Status CheckPositive(std::string_view field, double value) {
  if (std::isfinite(value) && value > 0) return absl::OkStatus();
  return BadInput(field, " is ", value, "; it must be above 0");
}

}  // namespace lockstep
