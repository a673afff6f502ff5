#pragma once

#include <cmath>

namespace lockstep {

// Dynamic loss scaling for fp16, which keeps small gradients from rounding to zero. The scale is a
// power of two, so dividing by it is exact.
class Scaler {
 public:
  Scaler() = default;
  Scaler(int exponent, int clean_steps) : exponent_(exponent), clean_steps_(clean_steps) {}

  int exponent() const { return exponent_; }
  int clean_steps() const { return clean_steps_; }
  double scale() const { return std::ldexp(1, exponent_); }

  // Call after each step. The scale halves if a gradient was not finite, and doubles after 2,000
  // steps in a row in which all were.
  void Update(bool was_finite) {
    constexpr int kStepsToGrow = 2000;
    clean_steps_ = was_finite ? (clean_steps_ + 1) % kStepsToGrow : 0;
    if (clean_steps_ == 0) exponent_ += was_finite ? 1 : -1;
  }

 private:
  int exponent_ = 16;
  int clean_steps_ = 0;
};

}  // namespace lockstep
