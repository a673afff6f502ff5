#pragma once

#include <optional>
#include <vector>

#include "worker/engine/graph/call.h"

namespace lockstep {

at::Tensor Meta(at::IntArrayRef shape, at::ScalarType dtype);

// Sets a node's results to meta tensors, from those of its arguments. It knows the operators that
// we write ourselves. Shapes that do not fit throw, naming the node.
void InferShapes(const Node& node, Values& values);

// A constant list of integers, however the argument spells it; one integer is a list of one.
std::optional<std::vector<int64_t>> ConstantInts(const Argument* argument);

// The same for a setting of a convolution or pooling, at one of its spatial dims.
std::optional<int64_t> SettingAt(const Node& node, std::string_view name, int64_t spatial_dim);

}  // namespace lockstep
