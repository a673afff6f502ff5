#include "worker/engine/graph/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/lstm_native.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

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

bool CanOneDnnTrainLstmIn(at::ScalarType dtype) {
  static const bool has_bf16 = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow("mkldnn::_is_mkldnn_bf16_supported", "")
                                   .typed<bool()>()
                                   .call();
  return dtype == at::kBFloat16 && has_bf16;
}

// LibTorch hands an LSTM with an fp32 input to oneDNN, and autocast narrows it only then. That
// fails if oneDNN has no kernel for the narrow dtype on this processor. Given an input that is
// already narrow, LibTorch sees this, and computes the LSTM from matrix products.
std::tuple<at::Tensor, at::Tensor, at::Tensor> LstmUnderCpuAutocast(
    const at::Tensor& input, at::TensorList state, at::TensorList weights, bool has_biases,
    int64_t layers, double dropout, bool trains, bool is_bidirectional, bool is_batch_first) {
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(at::kCPU);
  const bool narrows = input.scalar_type() == at::kFloat && !CanOneDnnTrainLstmIn(dtype);
  return at::native::lstm(narrows ? input.to(dtype) : input, state, weights, has_biases, layers,
                          dropout, trains, is_bidirectional, is_batch_first);
}

TORCH_LIBRARY_IMPL(aten, AutocastCPU, library) { library.impl("lstm.input", LstmUnderCpuAutocast); }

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
