#include "worker/engine/data/fit.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/engine/files/array.h"

namespace lockstep {
namespace {

template <typename Integer>
constexpr Bounds kRangeOf = {std::numeric_limits<Integer>::min(),
                             std::numeric_limits<Integer>::max()};

Bounds RangeOfDtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
      return {0, 1};
    case at::kByte:
      return kRangeOf<uint8_t>;
    case at::kChar:
      return kRangeOf<int8_t>;
    case at::kUInt16:
      return kRangeOf<uint16_t>;
    case at::kShort:
      return kRangeOf<int16_t>;
    case at::kUInt32:
      return kRangeOf<uint32_t>;
    case at::kInt:
      return kRangeOf<int32_t>;
    case at::kUInt64:
      return {.least = 0};
    default:
      return {};
  }
}

bool TakesIgnoredLabel(const Input& input) {
  return input.is_label && RangeOfDtype(input.dtype).Contains(kIgnoredLabel);
}

std::string InputDtypeText(const Input& input) {
  return DtypeName(input.dtype).value_or(c10::toString(input.dtype));
}

std::string SizesText(Bounds sizes) {
  if (sizes.least == sizes.most) return absl::StrCat(sizes.least);
  if (sizes.most != Bounds().most) return absl::StrCat(sizes.least, " to ", sizes.most);
  return sizes.least > 1 ? absl::StrCat(sizes.least, " or more") : "any";
}

// Widens `values` to `Number`, and finds the first for which `is_odd` returns true.
template <typename Number, typename Predicate>
std::optional<OddElement> FindElement(const at::Tensor& values, Predicate is_odd) {
  const at::Tensor wide = values.to(c10::CppTypeToScalarType<Number>::value);
  const std::span numbers(wide.const_data_ptr<Number>(), wide.numel());
  const auto found = std::ranges::find_if(numbers, is_odd);
  if (found == numbers.end()) return std::nullopt;
  return OddElement{found - numbers.begin(), std::format("{}", *found)};
}

std::optional<OddElement> FindOverflow(const at::Tensor& values, at::ScalarType dtype) {
  if (c10::promoteTypes(values.scalar_type(), dtype) == dtype) return std::nullopt;
  const at::Tensor is_kept =
      values.to(dtype).isfinite().logical_or(values.isfinite().logical_not());
  return FindElement<double>(values.masked_fill(is_kept, 0),
                             [](double value) { return value != 0; });
}

}  // namespace

Bounds AcceptedIntegers(const Input& input) {
  const Bounds held = RangeOfDtype(input.dtype);
  return {std::max(held.least, input.elements.least), std::min(held.most, input.elements.most)};
}

std::vector<std::string> LayoutFaults(const StoredTensor& stored, const Input& input) {
  std::vector<std::string> faults;
  const std::vector<int64_t>& shape = stored.shape;
  std::vector<std::string> wanted;
  if (shape.size() != input.shape.size()) {
    std::vector<std::string> sizes = {"samples"};
    for (size_t dim = 1; dim < input.shape.size(); ++dim)
      sizes.push_back(SizesText(input.shape[dim]));
    wanted.push_back(absl::StrCat("the model takes ", input.shape.size(), " dims: [",
                                  absl::StrJoin(sizes, ", "), "]"));
  }
  for (size_t dim = 1; dim < shape.size() && shape.size() == input.shape.size(); ++dim) {
    if (input.shape[dim].Contains(shape[dim])) continue;
    const auto [least, most] = input.shape[dim];
    wanted.push_back(absl::StrCat("in dim ", dim,
                                  input.name == "input_ids" ? ", the sequence_length," : "",
                                  " the model takes ",
                                  least == most        ? "exactly "
                                  : shape[dim] < least ? "at least "
                                                       : "at most ",
                                  std::clamp(shape[dim], least, most)));
  }
  if (!wanted.empty()) {
    faults.push_back(absl::StrCat("it has the shape ", ShapeText(shape), ", but ",
                                  absl::StrJoin(wanted, ", and ")));
  }

  const absl::StatusOr<at::ScalarType> type = ScalarTypeOf(stored.dtype);
  const bool takes_floats = c10::isFloatingType(input.dtype);
  // Integers are no floats here, because pixels from 0 to 255 were seldom meant as they stand.
  const bool is_mask = stored.dtype == "BOOL" || AcceptedIntegers(input) == Bounds{0, 1};
  if (!type.ok() || (c10::isFloatingType(*type) != takes_floats && !is_mask)) {
    faults.push_back(absl::StrCat("it has the dtype ", stored.dtype, ", but the model takes ",
                                  takes_floats ? "floats" : "integers", ", such as ",
                                  InputDtypeText(input)));
  }
  return faults;
}

std::optional<OddElement> FindMisfit(const at::Tensor& values, const Input& input) {
  if (c10::isFloatingType(input.dtype)) return FindOverflow(values, input.dtype);
  if (input.elements == Bounds() && values.scalar_type() == input.dtype) return std::nullopt;
  const Bounds accepted = AcceptedIntegers(input);
  const bool takes_ignored = TakesIgnoredLabel(input);
  const auto is_outside = [&](int64_t value) {
    return !accepted.Contains(value) && !(takes_ignored && value == kIgnoredLabel);
  };
  if (values.is_floating_point()) {
    return FindElement<double>(values, [&](double value) {
      return value != 0 && value != 1 && !(takes_ignored && value == kIgnoredLabel);
    });
  }
  if (values.scalar_type() != at::kUInt64) return FindElement<int64_t>(values, is_outside);
  return FindElement<uint64_t>(values, [&](uint64_t value) {
    return static_cast<int64_t>(value) < 0 || is_outside(static_cast<int64_t>(value));
  });
}

std::string AcceptedValuesText(const Input& input) {
  if (c10::isFloatingType(input.dtype))
    return absl::StrCat(InputDtypeText(input), ", in which that is infinite");
  const Bounds accepted = AcceptedIntegers(input);
  return absl::StrCat(input.elements == Bounds() ? InputDtypeText(input) + ", from " : "",
                      accepted.least, " to ", accepted.most,
                      TakesIgnoredLabel(input) ? ", or -100" : "");
}

std::optional<OddElement> FindNotFinite(const at::Tensor& values) {
  if (!values.is_floating_point()) return std::nullopt;
  return FindElement<double>(values, [](double value) { return !std::isfinite(value); });
}

}  // namespace lockstep
