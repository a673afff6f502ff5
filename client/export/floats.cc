#include "client/export/floats.h"

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// Half and BFloat16 convert only from and to floats.
template <typename Element>
using Wide = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <typename From, typename To>
absl::StatusOr<std::string> ConvertElements(std::string_view bytes) {
  const size_t count = bytes.size() / sizeof(From);
  std::string converted(count * sizeof(To), '\0');
  for (size_t i = 0; i < count; ++i) {
    From before = {};
    std::memcpy(&before, &bytes[i * sizeof(before)], sizeof(before));
    const Wide<From> value = before;
    const To after = static_cast<Wide<To>>(value);
    if (std::isinf(static_cast<Wide<To>>(after)) && !std::isinf(value))
      return absl::OutOfRangeError(absl::StrCat("holds ", value));
    std::memcpy(&converted[i * sizeof(after)], &after, sizeof(after));
  }
  return converted;
}

template <typename Function>
absl::StatusOr<std::string> WithFormat(std::string_view dtype, Function function) {
  if (dtype == "BF16") return function(torch::headeronly::BFloat16());
  if (dtype == "F16") return function(torch::headeronly::Half());
  return dtype == "F32" ? function(0.0F) : function(0.0);
}

}  // namespace

bool IsFloat(std::string_view dtype) {
  return dtype == "BF16" || dtype == "F16" || dtype == "F32" || dtype == "F64";
}

absl::StatusOr<std::string> ConvertFloats(std::string_view bytes, std::string_view from,
                                          std::string_view to) {
  return WithFormat(from, [&]<typename From>(From) {
    return WithFormat(to, [&]<typename To>(To) { return ConvertElements<From, To>(bytes); });
  });
}

}  // namespace lockstep
