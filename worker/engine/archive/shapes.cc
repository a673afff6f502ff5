#include "worker/engine/archive/shapes.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "absl/strings/str_split.h"
#include "common/status.h"

namespace lockstep {

std::vector<std::string> SymbolsIn(std::string_view expression) {
  const std::vector<std::string_view> parts = absl::StrSplit(expression, "Symbol('");
  std::vector<std::string> symbols;
  for (size_t i = 1; i < parts.size(); ++i)
    symbols.emplace_back(parts[i].substr(0, parts[i].find('\'')));
  return symbols;
}

RecordedShapes::Dim RecordedShapes::ReadDim(const Json& size) {
  if (size.contains("as_int")) return {size["as_int"], {}};
  // A size that depends on the data has no hint.
  const Json& expression = size.at("as_expr");
  const Json& hint = expression.at("hint");
  return {hint.is_null() ? 1 : hint.at("as_int").get<int64_t>(),
          SymbolsIn(expression.at("expr_str").get<std::string>())};
}

absl::Status RecordedShapes::Record(ValueId value, const Json& meta, const Precision& precision) {
  ASSIGN_OR_RETURN(const c10::ScalarType dtype, ReadScalarType(meta.at("dtype")));
  Shape& shape = shapes_[value] = {precision(dtype), {}};
  for (const Json& size : meta.at("sizes")) shape.dims.push_back(ReadDim(size));
  for (const Json& stride : meta.at("strides")) shape.strides.push_back(ReadDim(stride).example);
  return absl::OkStatus();
}

std::vector<int64_t> RecordedShapes::OrderOf(ValueId value) const {
  const Shape& shape = shapes_.at(value);
  std::vector<int64_t> order(shape.dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t dim) { return shape.strides.at(dim); });
  return order;
}

c10::ScalarType RecordedShapes::TypeOf(ValueId value) const {
  return shapes_.contains(value) ? shapes_.at(value).dtype : c10::ScalarType::Undefined;
}

int64_t RecordedShapes::DimsOf(ValueId value) const {
  return shapes_.contains(value) ? std::ssize(shapes_.at(value).dims) : -1;
}

bool RecordedShapes::IsFloating(ValueId value) const { return c10::isFloatingType(TypeOf(value)); }

int64_t RecordedShapes::FixedSize(ValueId value, size_t dim) const {
  if (!shapes_.contains(value) || dim >= shapes_.at(value).dims.size()) return 0;
  const Dim& size = shapes_.at(value).dims[dim];
  return size.symbols.empty() ? size.example : 0;
}

Values RecordedShapes::ScaledTo(const Graph& graph, const std::vector<at::Tensor>& inputs) const {
  std::map<std::string, double> growth;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<Dim>& dims = shapes_.at(graph.inputs[i].value).dims;
    for (int64_t dim = 0; inputs[i].defined() && dim < std::ssize(dims); ++dim) {
      if (dims[dim].symbols.size() != 1) continue;
      growth[dims[dim].symbols[0]] = static_cast<double>(inputs[i].size(dim)) /
                                     static_cast<double>(std::max<int64_t>(dims[dim].example, 1));
    }
  }
  Values values(graph.values);
  for (const auto& [value, shape] : shapes_) {
    std::vector<int64_t> sizes;
    for (const Dim& dim : shape.dims) {
      auto size = static_cast<double>(dim.example);
      for (const std::string& symbol : dim.symbols)
        size *= growth.contains(symbol) ? growth[symbol] : 1;
      sizes.push_back(std::llround(size));
    }
    values[value] = at::empty(sizes, at::TensorOptions(shape.dtype).device(at::kMeta));
  }
  return values;
}

}  // namespace lockstep
