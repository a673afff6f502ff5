#pragma once

#include <cmath>

namespace lockstep {

// The factor on an fp16 loss, which keeps small gradients from rounding to zero. It is a power of
// two, so dividing by it is exact.
class Scaler {
 public:
  Scaler() = default;
  Scaler(int exponent, int clean_steps) : exponent_(exponent), clean_steps_(clean_steps) {}

  int exponent() const { return exponent_; }
  int clean_steps() const { return clean_steps_; }
  double scale() const { return std::ldexp(1, exponent_); }

  // After each step, with whether all gradients were finite.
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
