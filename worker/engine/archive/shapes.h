// Reads the dtypes and shapes that an archive records. These functions may throw Json::exception.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/archive/types.h"
#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// Reads `meta`, an entry of the archive's `tensor_values`, into `shapes` as the record of `value`.
absl::Status RecordShape(ValueId value, const Json& meta, const Precision& precision,
                         RecordedShapes& shapes);

// Lists the names in a sympy expression such as "Mul(Integer(10), Symbol('s69', positive=True))".
std::vector<std::string> SymbolsIn(std::string_view expression);

}  // namespace lockstep
