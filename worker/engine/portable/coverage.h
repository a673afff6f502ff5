// Which operators portable arithmetic covers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "absl/functional/function_ref.h"

namespace lockstep {

// Returns the argument at an index of an operator's schema, or null if it is not known yet.
using ArgumentAt = absl::FunctionRef<const c10::IValue*(size_t)>;

// Whether the operator and its backward can run on floats in a PortableScope. For a convolution
// that also depends on its weight; see convolution.cc.
bool IsCovered(const c10::OperatorHandle& op, ArgumentAt argument);

// If the operator is covered only for other values of one of its arguments, such as the `mode` of
// `pad`, returns that argument's name. Otherwise returns "".
std::string_view UncoveredArgument(const c10::OperatorHandle& op, ArgumentAt argument);

}  // namespace lockstep
