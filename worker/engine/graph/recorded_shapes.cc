#include "worker/engine/graph/recorded_shapes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "worker/engine/graph/shapes.h"

namespace lockstep {

std::vector<int64_t> RecordedShapes::OrderOf(ValueId value) const {
  const Shape& shape = shapes_.at(value);
  std::vector<int64_t> order(shape.dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t dim) { return shape.strides.at(dim); });
  return order;
}

void RecordedShapes::CopyWithWidth(ValueId from, ValueId to, int64_t width) {
  if (DimsOf(from) < 1) return;
  Copy(from, to);
  shapes_[to].dims.back() = {width};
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
    values[value] = Meta(sizes, shape.dtype);
  }
  return values;
}

}  // namespace lockstep
