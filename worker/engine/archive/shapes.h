#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/io/json.h"
#include "worker/engine/archive/types.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// The dtypes and shapes that an archive records for its tensors, which hold for its example batch.
class RecordedShapes {
 public:
  // May throw Json::exception.
  absl::Status Record(ValueId value, const Json& meta, const Precision& precision);

  // Gives a value the record of another.
  void Copy(ValueId from, ValueId to) { shapes_[to] = shapes_.at(from); }

  // Undefined and -1 for a value with no record.
  c10::ScalarType TypeOf(ValueId value) const;
  int64_t DimsOf(ValueId value) const;
  bool IsFloating(ValueId value) const;
  // The size of a dim that is the same for all batches; else 0.
  int64_t FixedSize(ValueId value, size_t dim) const;
  // Its dims as they lay in the exporter's memory, the outermost first.
  std::vector<int64_t> OrderOf(ValueId value) const;

  // Meta tensors for other inputs. Each size is taken to grow in proportion to the inputs' sizes
  // that it names, which is exact for the batch in all but rare cases.
  Values ScaledTo(const Graph& graph, const std::vector<at::Tensor>& inputs) const;

 private:
  struct Dim {
    int64_t example = 0;
    std::vector<std::string> symbols;
  };
  static Dim ReadDim(const Json& size);

  struct Shape {
    c10::ScalarType dtype;
    std::vector<Dim> dims;
    std::vector<int64_t> strides = {};
  };

  std::map<ValueId, Shape> shapes_;
};

// The names in a sympy expression such as "Mul(Integer(10), Symbol('s69', positive=True))".
std::vector<std::string> SymbolsIn(std::string_view expression);

}  // namespace lockstep
