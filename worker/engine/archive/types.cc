#include "worker/engine/archive/types.h"

#include <array>

#include "common/status.h"

namespace lockstep {

absl::StatusOr<c10::ScalarType> ReadScalarType(const Json& code) {
  constexpr std::array kFromOne = {
      c10::kByte,          c10::kChar,  c10::kShort,   c10::kInt,         c10::kLong,
      c10::kHalf,          c10::kFloat, c10::kDouble,  c10::kComplexHalf, c10::kComplexFloat,
      c10::kComplexDouble, c10::kBool,  c10::kBFloat16};
  const int64_t number = code;
  if (number >= 1 && number <= std::ssize(kFromOne)) return kFromOne[number - 1];
  return BadInput("it uses dtype number ", number, " of the export schema, which is not supported");
}

}  // namespace lockstep
