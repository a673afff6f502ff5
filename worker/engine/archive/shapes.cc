#include "worker/engine/archive/shapes.h"

#include "absl/strings/str_split.h"
#include "common/status.h"

namespace lockstep {
namespace {

RecordedShapes::Dim ReadDim(const Json& size) {
  if (size.contains("as_int")) return {size["as_int"], {}};
  // A size that depends on the data has no hint.
  const Json& expression = size.at("as_expr");
  const Json& hint = expression.at("hint");
  return {hint.is_null() ? 1 : hint.at("as_int").get<int64_t>(),
          SymbolsIn(expression.at("expr_str").get<std::string>())};
}

}  // namespace

absl::Status RecordShape(ValueId value, const Json& meta, const Precision& precision,
                         RecordedShapes& shapes) {
  ASSIGN_OR_RETURN(const c10::ScalarType dtype, ReadScalarType(meta.at("dtype")));
  RecordedShapes::Shape shape = {precision(dtype)};
  for (const Json& size : meta.at("sizes")) shape.dims.push_back(ReadDim(size));
  for (const Json& stride : meta.at("strides")) shape.strides.push_back(ReadDim(stride).example);
  shapes.Record(value, std::move(shape));
  return absl::OkStatus();
}

std::vector<std::string> SymbolsIn(std::string_view expression) {
  const std::vector<std::string_view> parts = absl::StrSplit(expression, "Symbol('");
  std::vector<std::string> symbols;
  for (size_t i = 1; i < parts.size(); ++i)
    symbols.emplace_back(parts[i].substr(0, parts[i].find('\'')));
  return symbols;
}

}  // namespace lockstep
