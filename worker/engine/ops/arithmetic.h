// A graph with a dynamic batch computes sizes with Python's arithmetic. The dispatcher operator
// lockstep::arithmetic(str function, Scalar[] operands) -> Scalar does the same.
#pragma once

#include <cstddef>
#include <string_view>

namespace lockstep {

// Returns how many operands a function such as "_operator.mul" takes, or 0 if it is unknown.
size_t ArithmeticOperands(std::string_view function);

}  // namespace lockstep
