// Python's arithmetic on sizes, which a graph with a dynamic batch has, as the dispatcher operator
// lockstep::arithmetic(str function, Scalar[] operands) -> Scalar.
#pragma once

#include <cstddef>
#include <string_view>

namespace lockstep {

// The number of operands of a function such as "_operator.mul" or "torch.sym_max"; 0 if unknown.
size_t ArithmeticOperands(std::string_view function);

}  // namespace lockstep
