#include "worker/engine/graph/shapes.h"

#include <ATen/ops/empty.h>

namespace lockstep {

at::Tensor Meta(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, at::TensorOptions(dtype).device(at::kMeta));
}

void InferShapes(const Node& node, Values& values) {
  const OperatorTraits& traits = node.op.traits();
  if (traits.kind == OperatorTraits::Kind::kCausalMask) return;
  std::vector<at::Tensor> reads;
  for (const ValueId value : ValuesOf(node)) {
    if (values[value].isTensor()) reads.push_back(values[value].toTensor());
  }
  try {
    if (traits.keeps_shape || traits.shape != nullptr) {
      const Argument* dtype = FindArgument(node, "dtype");
      values[node.results[0]] =
          Meta(traits.keeps_shape ? reads[0].sizes().vec() : traits.shape(node, reads),
               dtype != nullptr && dtype->constant.isInt() ? dtype->constant.toScalarType()
                                                           : reads[0].scalar_type());
    } else {
      Call(node, 0, {.device = at::kMeta, .training = false}, values);
    }
  } catch (const c10::Error& error) {
    throw std::invalid_argument(Describe(node) + ": " + error.what_without_backtrace());
  }
}

}  // namespace lockstep
