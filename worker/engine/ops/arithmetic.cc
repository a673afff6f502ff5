#include "worker/engine/ops/arithmetic.h"

#include <torch/library.h>

#include <cmath>
#include <map>

#include "common/elementary.h"

namespace lockstep {
namespace {

// A long double holds every int64 exactly.
using Number = long double;

struct SizeFunction {
  enum Result : uint8_t { kAsOperands, kInteger, kFloat, kBool };

  size_t operands;
  Result result;
  Number (*compute)(Number, Number, Number);
};

// It is exact for integers, and does not depend on the processor's own functions.
Number PowerOf(Number base, Number exponent) {
  if (exponent == 0.5) return std::sqrt(static_cast<double>(base));
  if (exponent < 0 || exponent > 64 || std::floor(exponent) != exponent)
    return Pow(static_cast<double>(base), static_cast<double>(exponent));
  Number power = 1;
  for (int i = 0; i < exponent; ++i) power *= base;
  return power;
}

#define FORMULA(expression)                                                             \
  []([[maybe_unused]] Number a, [[maybe_unused]] Number b, [[maybe_unused]] Number c) { \
    return static_cast<Number>(expression);                                             \
  }

const std::map<std::string_view, SizeFunction> kFunctions = {
    {"_operator.add", {2, SizeFunction::kAsOperands, FORMULA(a + b)}},
    {"_operator.sub", {2, SizeFunction::kAsOperands, FORMULA(a - b)}},
    {"_operator.mul", {2, SizeFunction::kAsOperands, FORMULA(a * b)}},
    {"_operator.floordiv", {2, SizeFunction::kAsOperands, FORMULA(std::floor(a / b))}},
    {"_operator.mod", {2, SizeFunction::kAsOperands, FORMULA(a - b * std::floor(a / b))}},
    {"_operator.pow", {2, SizeFunction::kAsOperands, FORMULA(PowerOf(a, b))}},
    {"_operator.neg", {1, SizeFunction::kAsOperands, FORMULA(-a)}},
    {"_operator.pos", {1, SizeFunction::kAsOperands, FORMULA(a)}},
    {"_operator.truediv",
     {2, SizeFunction::kFloat, FORMULA(static_cast<double>(a) / static_cast<double>(b))}},
    {"_operator.eq", {2, SizeFunction::kBool, FORMULA(a == b)}},
    {"_operator.ne", {2, SizeFunction::kBool, FORMULA(a != b)}},
    {"_operator.lt", {2, SizeFunction::kBool, FORMULA(a < b)}},
    {"_operator.le", {2, SizeFunction::kBool, FORMULA(a <= b)}},
    {"_operator.gt", {2, SizeFunction::kBool, FORMULA(a > b)}},
    {"_operator.ge", {2, SizeFunction::kBool, FORMULA(a >= b)}},
    {"_operator.and_", {2, SizeFunction::kBool, FORMULA(a != 0 && b != 0)}},
    {"_operator.or_", {2, SizeFunction::kBool, FORMULA(a != 0 || b != 0)}},
    {"math.trunc", {1, SizeFunction::kInteger, FORMULA(std::trunc(a))}},
    {"torch.sym_int", {1, SizeFunction::kInteger, FORMULA(std::trunc(a))}},
    {"torch.sym_float", {1, SizeFunction::kFloat, FORMULA(a)}},
    {"torch.sym_not", {1, SizeFunction::kBool, FORMULA(a == 0)}},
    {"torch.sym_min", {2, SizeFunction::kAsOperands, FORMULA(std::min(a, b))}},
    {"torch.sym_max", {2, SizeFunction::kAsOperands, FORMULA(std::max(a, b))}},
    {"torch.sym_ite", {3, SizeFunction::kAsOperands, FORMULA(a != 0 ? b : c)}},
    {"torch._sym_sqrt", {1, SizeFunction::kFloat, FORMULA(std::sqrt(static_cast<double>(a)))}},
};

#undef FORMULA

at::Scalar Compute(std::string_view name, at::ArrayRef<at::Scalar> operands) {
  TORCH_CHECK(!operands.empty() && operands.size() == ArithmeticOperands(name), "unknown function ",
              name);
  const SizeFunction& function = kFunctions.at(name);
  std::array<Number, 3> numbers = {};
  bool has_float = false;
  for (size_t i = 0; i < operands.size(); ++i) {
    has_float = has_float || operands[i].isFloatingPoint();
    numbers[i] =
        operands[i].isFloatingPoint() ? Number{operands[i].toDouble()} : operands[i].toLong();
  }
  const Number result = function.compute(numbers[0], numbers[1], numbers[2]);
  if (function.result == SizeFunction::kBool) return result != 0;
  const bool is_float =
      function.result == SizeFunction::kFloat ||
      (function.result == SizeFunction::kAsOperands && (has_float || std::fmod(result, 1) != 0));
  if (is_float) return static_cast<double>(result);
  TORCH_CHECK(std::fabs(result) < 0x1p63L, name, " gives no 64-bit integer");
  return static_cast<int64_t>(result);
}

}  // namespace

size_t ArithmeticOperands(std::string_view function) {
  const auto found = kFunctions.find(function);
  return found == kFunctions.end() ? 0 : found->second.operands;
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("arithmetic(str function, Scalar[] operands) -> Scalar", Compute);
}

}  // namespace lockstep
