#include "worker/engine/graph/autocast.h"

#include <torch/csrc/autograd/custom_function.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct CastAgain : torch::autograd::Function<CastAgain> {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& /*x*/,
                            const at::Tensor& cast) {
    return cast.detach();
  }
  // NOLINTNEXTLINE(readability-identifier-naming)
  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {gradients[0].to(at::kFloat), {}};
  }
};

// The references are weak, so the copy lives only for as long as a product has saved it.
struct LastCast {
  WeakTensor source;
  int64_t version;
  WeakTensor cast;
};

thread_local std::optional<LastCast> last;

}  // namespace

at::Tensor SharedCast(const at::Tensor& x, at::ScalarType dtype) {
  if (last && last->source.lock() == x.getIntrusivePtr() && last->version == x._version()) {
    const at::Tensor cast(last->cast.lock());
    if (cast.defined() && cast.scalar_type() == dtype) return CastAgain::apply(x, cast.detach());
  }
  at::Tensor cast = x.to(dtype);
  last = {WeakTensor(x.getIntrusivePtr()), x._version(), WeakTensor(cast.getIntrusivePtr())};
  return cast;
}

bool NarrowsArguments(const Node& node) {
  return node.follows_autocast &&
         node.op.traits().autocast == OperatorTraits::Autocast::kNarrowsArguments;
}

}  // namespace lockstep
