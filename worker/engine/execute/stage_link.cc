#include "worker/engine/execute/stage_link.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>

#include "worker/engine/comm/bytes.h"
#include "worker/engine/execute/layout.h"

namespace lockstep {
namespace {

// A message starts with one of these for each value, since shapes may depend on the data.
struct Label {
  enum Kind : int64_t { kNone, kTensor, kInteger, kFloat, kBool };  // NOLINT(performance-enum-size)

  Kind kind;
  int64_t number;  // A number's bits, or a tensor's dtype.
  int64_t requires_grad;
  int64_t layout;
  int64_t dims;
  std::array<int64_t, 16> shape;
};

at::Tensor NewLabels(size_t count) {
  return at::zeros({static_cast<int64_t>(count * sizeof(Label))}, at::kByte);
}

Label LabelOf(const c10::IValue& value) {
  if (value.isInt()) return {Label::kInteger, value.toInt(), 0, 0, 0, {}};
  if (value.isBool()) return {Label::kBool, value.toBool() ? 1 : 0, 0, 0, 0, {}};
  if (value.isDouble())
    return {Label::kFloat, std::bit_cast<int64_t>(value.toDouble()), 0, 0, 0, {}};
  if (value.isNone() || !value.toTensor().defined()) return {};
  const at::Tensor& tensor = value.toTensor();
  Label label = {Label::kTensor,
                 static_cast<int64_t>(tensor.scalar_type()),
                 tensor.requires_grad() ? 1 : 0,
                 static_cast<int64_t>(LayoutAtBorder(tensor)),
                 tensor.dim(),
                 {}};
  TORCH_CHECK(tensor.dim() <= std::ssize(label.shape),
              "a tensor between stages has more than 16 dims");
  std::ranges::copy(tensor.sizes(), label.shape.begin());
  return label;
}

std::span<Label> LabelsIn(const at::Tensor& header) {
  return {static_cast<Label*>(header.data_ptr()), header.numel() / sizeof(Label)};
}

}  // namespace

Link::Link(Communicator& pair, at::Device device) : pair_(pair), device_(device) {
  // NCCL connects two ranks at their first message, and blocks the host meanwhile.
  Exchange({at::zeros({1}, device)}, 1);
}

std::vector<at::Tensor> Link::ForOther(const at::Tensor& tensor) const {
  std::vector<at::Tensor> tensors(2);
  tensors[1 - pair_.rank()] = tensor;
  return tensors;
}

std::vector<c10::IValue> Link::Exchange(const std::vector<c10::IValue>& values, size_t count) {
  if (values.empty() && count == 0) return {};
  const at::Tensor own_header = NewLabels(values.size());
  const at::Tensor header = NewLabels(count);
  std::vector<at::Tensor> leaving;
  for (size_t i = 0; i < values.size(); ++i) {
    const Label& label = LabelsIn(own_header)[i] = LabelOf(values[i]);
    if (label.kind == Label::kTensor)
      leaving.push_back(BytesOf(
          values[i].toTensor().detach().contiguous(static_cast<at::MemoryFormat>(label.layout))));
  }
  pair_.AllToAllOnHost(ForOther(header), ForOther(own_header)).Wait();

  std::vector<c10::IValue> received;
  std::vector<at::Tensor> arriving;
  for (const Label& label : LabelsIn(header)) {
    c10::IValue& value = received.emplace_back();
    if (label.kind == Label::kInteger) value = label.number;
    if (label.kind == Label::kBool) value = label.number != 0;
    if (label.kind == Label::kFloat) value = std::bit_cast<double>(label.number);
    if (label.kind != Label::kTensor) continue;
    const at::Tensor tensor =
        at::empty(at::IntArrayRef(label.shape.data(), label.dims),
                  at::TensorOptions(static_cast<at::ScalarType>(label.number)).device(device_),
                  static_cast<at::MemoryFormat>(label.layout));
    arriving.push_back(BytesOf(tensor));
    value = tensor.requires_grad_(label.requires_grad != 0);
  }
  arriving.resize(std::max(arriving.size(), leaving.size()));
  leaving.resize(arriving.size());
  for (size_t i = 0; i < arriving.size(); ++i)
    pair_.AllToAll(ForOther(arriving[i]), ForOther(leaving[i]), at::kByte).Wait();
  return received;
}

}  // namespace lockstep
