#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace lockstep {

// The dtypes and shapes that an exporter recorded for a graph's values, on its example batch.
class RecordedShapes {
 public:
  struct Dim {
    // The size in the example batch.
    int64_t example = 0;
    // The names of the dynamic sizes that this one depends on.
    std::vector<std::string> symbols = {};
  };

  struct Shape {
    c10::ScalarType dtype = c10::kFloat;
    std::vector<Dim> dims = {};
    std::vector<int64_t> strides = {};
  };

  bool empty() const { return shapes_.empty(); }

  void Record(ValueId value, Shape shape) { shapes_[value] = std::move(shape); }
  // Gives the value `to` the record of the value `from`.
  void Copy(ValueId from, ValueId to) { shapes_[to] = shapes_.at(from); }
  // The same with another size of the last dim. It does nothing if `from` has no record.
  void CopyWithWidth(ValueId from, ValueId to, int64_t width);

  // Returns null for a value with no record, such as a number.
  const Shape* Find(ValueId value) const {
    const auto found = shapes_.find(value);
    return found == shapes_.end() ? nullptr : &found->second;
  }
  // Returns Undefined for a value with no record.
  c10::ScalarType TypeOf(ValueId value) const;
  bool IsFloating(ValueId value) const;
  // Returns the number of dims, or -1 for a value with no record.
  int64_t DimsOf(ValueId value) const;
  // Returns the size of a dim if it is known to be the same for all batches, and else 0.
  int64_t FixedSize(ValueId value, size_t dim) const;
  // Lists the value's dims as they lay in the exporter's memory, the outermost first.
  std::vector<int64_t> OrderOf(ValueId value) const;

  // Returns the recorded values as meta tensors, for other `inputs` than the example's. Each size
  // is taken to grow in proportion to the dynamic sizes that it depends on, which is exact for the
  // batch in all but rare cases.
  Values ScaledTo(const Graph& graph, const std::vector<at::Tensor>& inputs) const;

 private:
  std::map<ValueId, Shape> shapes_;
};

}  // namespace lockstep
