#include "client/floats.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// Drops the last `count` bits, and rounds to the nearest, or to the even one of two as near.
uint32_t ShiftRounding(uint32_t bits, uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

// Each of these formats has the type that stores an element, and conversions to and from doubles.
template <typename Native>
struct NativeFloat {
  using Stored = Native;
  static double Widen(Stored value) { return value; }
  static Stored Narrow(double value) { return static_cast<Stored>(value); }
};

struct BrainFloat {
  using Stored = uint16_t;
  static double Widen(Stored bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static Stored Narrow(double value) {
    if (std::isnan(value)) return 0x7FC0;
    return ShiftRounding(std::bit_cast<uint32_t>(static_cast<float>(value)), 16);
  }
};

struct HalfFloat {
  using Stored = uint16_t;
  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kInfinity = 0x7C00;
  static constexpr uint32_t kLeastNormal = 0x0400;
  // The exponent's bias is 112 less than a float's, and the fraction has 13 bits fewer.
  static constexpr uint32_t kBiasDifference = 112U << 23;
  static constexpr uint32_t kDroppedBits = 13;

  static double Widen(Stored bits) {
    const uint32_t size = bits & ~kSign;
    double value = std::bit_cast<float>((size << kDroppedBits) + kBiasDifference);
    if (size < kLeastNormal) value = size * 0x1p-24;
    if (size >= kInfinity) value = size == kInfinity ? INFINITY : NAN;
    return (bits & kSign) == 0 ? value : -value;
  }
  static Stored Narrow(double value) {
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    const float size = std::fabs(static_cast<float>(value));
    if (std::isnan(size)) return sign | 0x7E00;
    if (size >= 0x1p16F) return sign | kInfinity;
    if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::rint(size * 0x1p24F));
    return sign | ShiftRounding(std::bit_cast<uint32_t>(size) - kBiasDifference, kDroppedBits);
  }
};

template <typename From, typename To>
absl::StatusOr<std::string> ConvertElements(std::string_view bytes) {
  const size_t count = bytes.size() / sizeof(typename From::Stored);
  std::string converted(count * sizeof(typename To::Stored), '\0');
  for (size_t i = 0; i < count; ++i) {
    typename From::Stored before = 0;
    std::memcpy(&before, &bytes[i * sizeof(before)], sizeof(before));
    const double value = From::Widen(before);
    const typename To::Stored after = To::Narrow(value);
    if (std::isinf(To::Widen(after)) && !std::isinf(value))
      return absl::OutOfRangeError(absl::StrCat("holds ", value));
    std::memcpy(&converted[i * sizeof(after)], &after, sizeof(after));
  }
  return converted;
}

template <typename Function>
absl::StatusOr<std::string> WithFormat(std::string_view dtype, Function function) {
  if (dtype == "BF16") return function(BrainFloat());
  if (dtype == "F16") return function(HalfFloat());
  return dtype == "F32" ? function(NativeFloat<float>()) : function(NativeFloat<double>());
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
