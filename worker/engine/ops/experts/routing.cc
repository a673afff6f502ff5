#include "worker/engine/ops/experts/routing.h"

#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <functional>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {
namespace {

// Calls visit(token, expert) for each choice of each token that counts. A mask of another size
// belongs to other tokens than the layer's, and hides none.
template <typename Visit>
void ForEachChoice(const at::Tensor& choices, const c10::IValue& mask, int64_t experts,
                   Visit visit) {
  TORCH_CHECK(choices.dim() == 2, "its choices have the shape ", choices.sizes());
  const at::Tensor chosen = Communicator::ToHost(choices).contiguous();
  const bool has_mask = mask.isTensor() && mask.toTensor().numel() == chosen.size(0);
  const at::Tensor counts =
      has_mask ? Communicator::ToHost(mask.toTensor()).ne(0).contiguous() : at::Tensor();
  const bool* is_counted = has_mask ? counts.const_data_ptr<bool>() : nullptr;
  const auto* expert = chosen.const_data_ptr<int64_t>();
  const int64_t width = chosen.size(1);
  for (int64_t at = 0, end = chosen.numel(); at < end; ++at) {
    TORCH_CHECK(expert[at] >= 0 && expert[at] < experts, "a token has chosen expert ", expert[at],
                " of ", experts);
    if (!has_mask || is_counted[at / width]) visit(at / width, expert[at]);
  }
}

}  // namespace

void RoutingLog::Note(const torch::jit::Stack& arguments, int64_t first_row, int64_t rows) {
  const at::Tensor& choices = arguments[0].toTensor();
  Layer& layer = layers.at(arguments[2].toInt());
  const int64_t first_token = choices.size(0) / rows * first_row;
  auto hash = static_cast<uint64_t>(layer.fingerprint);
  ForEachChoice(choices, arguments[1], std::ssize(layer.loads), [&](int64_t token, int64_t expert) {
    ++layer.loads[expert];
    hash += HashElement(expert, first_token + token);
  });
  layer.fingerprint = static_cast<int64_t>(hash);
}

void RoutingLog::SumOver(Communicator& group) {
  std::vector<int64_t> all;
  for (const Layer& layer : layers) {
    all.push_back(layer.fingerprint);
    all.insert(all.end(), layer.loads.begin(), layer.loads.end());
  }
  group.SumIntegers(all);
  auto next = all.begin();
  for (Layer& layer : layers) {
    layer.fingerprint = *next++;
    for (int64_t& load : layer.loads) load = *next++;
  }
}

void BatchLoads::EndCounting() {
  group_.SumIntegers(sums_);
  phase_ = kCounted;
}

const std::vector<int64_t>& BatchLoads::Take(const std::vector<int64_t>& loads) {
  if (phase_ != kCounted) std::ranges::transform(sums_, loads, sums_.begin(), std::plus());
  if (phase_ == kAtOnce) EndCounting();
  return sums_;
}

void RunBatchLoads(BatchLoads* batch, torch::jit::Stack& stack) {
  const at::Tensor choices = stack[0].toTensor();
  std::vector<int64_t> loads(stack[2].toInt());
  ForEachChoice(choices, stack[1], std::ssize(loads),
                [&](int64_t /*token*/, int64_t expert) { ++loads[expert]; });
  stack = {at::tensor(batch == nullptr ? loads : batch->Take(loads)).to(choices.device())};
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  // These have no kernels, as they need the state of the pass: Call runs them.
  library.def("note_routing(Tensor choices, Tensor? mask, int layer) -> ()");
  library.def("batch_loads(Tensor choices, Tensor? mask, int experts) -> Tensor");
}

}  // namespace lockstep
