// Watches LibTorch's operators, as the stand-ins cannot tell what memory a kernel uses.
#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <ATen/record_function.h>

#include <string>
#include <string_view>
#include <vector>

#include "tests/dry_gpu/reports.h"

namespace lockstep::dry_gpu {
namespace {

struct Extent {
  const void* begin;
  size_t bytes;
};

struct Running final : at::ObserverContext {
  std::string name;
  const char* outer_name = nullptr;
  void* outer_launch = nullptr;
  std::vector<Extent> inputs;
};

// Device memory reads as zeros, and a step with no targets would be skipped. So a count that is
// read within the scope of this name is made to read as 1.
constexpr std::string_view kCounting = "count the targets";
thread_local bool is_counting = false;

void Collect(const c10::IValue& value, std::vector<Extent>& extents) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) Collect(item, extents);
  }
  if (!value.isTensor()) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.is_cuda() || !tensor.has_storage() || tensor.numel() == 0)
    return;
  int64_t elements = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  // A view of a freed parameter has an offset into no memory, and any kernel's use of it is a
  // finding.
  const char* begin = static_cast<const char*>(tensor.storage().data()) +
                      tensor.storage_offset() * tensor.element_size();
  extents.push_back({begin, static_cast<size_t>(elements * tensor.element_size())});
}

std::unique_ptr<at::ObserverContext> Enter(const at::RecordFunction& call) {
  if (call.isAsync()) return nullptr;
  auto running = std::make_unique<Running>();
  const std::string_view name = running->name = call.name();
  if (call.scope() == at::RecordScope::USER_SCOPE && name.starts_with("step "))
    DryGpuBeginStep(std::stoi(running->name.substr(5)));
  is_counting = is_counting || name == kCounting;
  running->outer_name = DryGpuSetOperator(running->name.c_str());
  running->outer_launch = DryGpuSwapLaunch(nullptr);
  if (!DryGpuWatches()) return running;
  for (const c10::IValue& input : call.inputs()) Collect(input, running->inputs);
  if (is_counting && name == "aten::_local_scalar_dense" && !running->inputs.empty()) {
    const at::Tensor one = at::ones({}, call.inputs()[0].toTensor().scalar_type());
    DryGpuSetNextRead(one.const_data_ptr(), one.nbytes());
  }
  return running;
}

void Leave(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto& running = static_cast<const Running&>(*context);
  is_counting = is_counting && running.name != kCounting;
  // Only an operator that itself launched something has touched its tensors.
  if (void* stream = DryGpuSwapLaunch(running.outer_launch); stream != nullptr && DryGpuWatches()) {
    std::vector<Extent> outputs;
    for (const c10::IValue& output : call.outputs()) Collect(output, outputs);
    const bool writes_inputs = outputs.empty() && running.name.ends_with('_');
    for (const Extent& input : running.inputs)
      DryGpuTouch(stream, input.begin, input.bytes, writes_inputs);
    for (const Extent& output : outputs)
      DryGpuTouch(stream, output.begin, output.bytes, /*writes=*/true);
  }
  DryGpuSetOperator(running.outer_name);
}

at::CallbackHandle Install() {
  at::RecordFunctionCallback callback(Enter, Leave);
  return at::addGlobalCallback(DryGpuWatches() ? callback.needsInputs(true).needsOutputs(true)
                                               : callback.scopes({at::RecordScope::USER_SCOPE}));
}

[[maybe_unused]] const at::CallbackHandle kInstalled = Install();

}  // namespace
}  // namespace lockstep::dry_gpu
