#include "worker/engine/train/link.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>

#include "worker/engine/train/layout.h"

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

}  // namespace

Transfer Link::Pass(const at::Tensor& tensor, bool is_outgoing) {
  const at::Tensor flat = tensor.as_strided({tensor.numel()}, {1});
  return pair_.Broadcast(flat, is_outgoing ? pair_.rank() : 1 - pair_.rank());
}

void Link::Send(const std::vector<c10::IValue>& values) {
  Flush();
  const at::Tensor header = NewLabels(values.size());
  const std::span labels(static_cast<Label*>(header.data_ptr()), values.size());
  std::ranges::transform(values, labels.begin(), LabelOf);
  sending_.push_back(Pass(header, true));
  for (size_t i = 0; i < values.size(); ++i) {
    if (labels[i].kind == Label::kTensor)
      sending_.push_back(Pass(
          values[i].toTensor().detach().contiguous(static_cast<at::MemoryFormat>(labels[i].layout)),
          true));
  }
}

std::vector<c10::IValue> Link::Receive(size_t count) {
  const at::Tensor header = NewLabels(count);
  Pass(header, false).Wait();
  std::vector<c10::IValue> values;
  for (const Label& label : std::span(static_cast<const Label*>(header.data_ptr()), count)) {
    c10::IValue& value = values.emplace_back();
    if (label.kind == Label::kInteger) value = label.number;
    if (label.kind == Label::kBool) value = label.number != 0;
    if (label.kind == Label::kFloat) value = std::bit_cast<double>(label.number);
    if (label.kind != Label::kTensor) continue;
    const at::Tensor tensor =
        at::empty(at::IntArrayRef(label.shape.data(), label.dims),
                  at::TensorOptions(static_cast<at::ScalarType>(label.number)).device(device_),
                  static_cast<at::MemoryFormat>(label.layout));
    Pass(tensor, false).Wait();
    value = tensor.requires_grad_(label.requires_grad != 0);
  }
  return values;
}

void Link::Flush() {
  for (Transfer& transfer : std::exchange(sending_, {})) transfer.Wait();
}

}  // namespace lockstep
