#include "worker/engine/execute/stage_link.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>

#include "worker/engine/execute/layout.h"

namespace lockstep {
namespace {

// Describes one value of a message. The descriptions go first, since shapes may depend on the data.
struct ValueDescription {
  enum Kind : int64_t { kNone, kTensor, kInteger, kFloat, kBool };  // NOLINT(performance-enum-size)

  Kind kind;
  int64_t number;  // A number's bits, or a tensor's dtype.
  int64_t requires_grad;
  int64_t layout;
  int64_t dims;
  std::array<int64_t, 16> shape;
};

at::Tensor NewHeader(size_t count) {
  return at::zeros({static_cast<int64_t>(count * sizeof(ValueDescription))}, at::kByte);
}

ValueDescription DescriptionOf(const c10::IValue& value) {
  if (value.isInt()) return {ValueDescription::kInteger, value.toInt(), 0, 0, 0, {}};
  if (value.isBool()) return {ValueDescription::kBool, value.toBool() ? 1 : 0, 0, 0, 0, {}};
  if (value.isDouble())
    return {ValueDescription::kFloat, std::bit_cast<int64_t>(value.toDouble()), 0, 0, 0, {}};
  if (value.isNone() || !value.toTensor().defined()) return {};
  const at::Tensor& tensor = value.toTensor();
  ValueDescription description = {ValueDescription::kTensor,
                                  static_cast<int64_t>(tensor.scalar_type()),
                                  tensor.requires_grad() ? 1 : 0,
                                  static_cast<int64_t>(LayoutAtBoundary(tensor)),
                                  tensor.dim(),
                                  {}};
  TORCH_CHECK(tensor.dim() <= std::ssize(description.shape),
              "a tensor between stages has more than 16 dims");
  std::ranges::copy(tensor.sizes(), description.shape.begin());
  return description;
}

std::span<ValueDescription> DescriptionsIn(const at::Tensor& header) {
  return {static_cast<ValueDescription*>(header.data_ptr()),
          header.numel() / sizeof(ValueDescription)};
}

}  // namespace

StageLink::StageLink(Communicator& pair, at::Device device) : pair_(pair), device_(device) {
  // NCCL connects two ranks at their first message and blocks the host meanwhile, so send one now.
  Exchange({at::zeros({1}, device)}, 1);
}

std::vector<at::Tensor> StageLink::ForOther(const at::Tensor& tensor) const {
  std::vector<at::Tensor> tensors(2);
  tensors[1 - pair_.rank()] = tensor;
  return tensors;
}

std::vector<c10::IValue> StageLink::Exchange(const std::vector<c10::IValue>& values, size_t count) {
  if (values.empty() && count == 0) return {};
  const at::Tensor own_header = NewHeader(values.size());
  const at::Tensor header = NewHeader(count);
  std::vector<at::Tensor> leaving;
  for (size_t i = 0; i < values.size(); ++i) {
    const ValueDescription& description = DescriptionsIn(own_header)[i] = DescriptionOf(values[i]);
    if (description.kind == ValueDescription::kTensor)
      leaving.push_back(values[i].toTensor().detach().contiguous(
          static_cast<at::MemoryFormat>(description.layout)));
  }
  pair_.AllToAllOnHost(ForOther(header), ForOther(own_header)).Wait();

  std::vector<c10::IValue> received;
  std::vector<at::Tensor> arriving;
  for (const ValueDescription& description : DescriptionsIn(header)) {
    c10::IValue& value = received.emplace_back();
    if (description.kind == ValueDescription::kInteger) value = description.number;
    if (description.kind == ValueDescription::kBool) value = description.number != 0;
    if (description.kind == ValueDescription::kFloat)
      value = std::bit_cast<double>(description.number);
    if (description.kind != ValueDescription::kTensor) continue;
    const at::Tensor tensor = at::empty(
        at::IntArrayRef(description.shape.data(), description.dims),
        at::TensorOptions(static_cast<at::ScalarType>(description.number)).device(device_),
        static_cast<at::MemoryFormat>(description.layout));
    arriving.push_back(tensor);
    value = tensor.requires_grad_(description.requires_grad != 0);
  }
  arriving.resize(std::max(arriving.size(), leaving.size()));
  leaving.resize(arriving.size());
  for (size_t i = 0; i < arriving.size(); ++i)
    pair_.AllToAll(ForOther(arriving[i]), ForOther(leaving[i])).Wait();
  return received;
}

}  // namespace lockstep
