// Offers the engine's operators and portable arithmetic to tests in Python, which load this library
// with torch.ops.load_library.
#include <torch/library.h>

#include "worker/engine/data/resize.h"
#include "worker/engine/portable/coverage.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

// Whether an overload of the operator is covered, with some arguments that the lists allow.
bool CoversAnyOverload(const std::string& name) {
  const std::map<std::string, c10::IValue> usual = {{"alpha", 1},
                                                    {"mode", "constant"},
                                                    {"ord", 2},
                                                    {"scale_grad_by_freq", false},
                                                    {"transposed", false}};
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static const std::vector<c10::OperatorName> kAll = dispatcher.getAllOpNames();
  return std::ranges::any_of(kAll, [&](const c10::OperatorName& overload) {
    const auto op = overload.name == name ? dispatcher.findSchema(overload) : std::nullopt;
    return op && IsCovered(*op, [&](size_t index) {
             const auto found = usual.find(op->schema().arguments()[index].name());
             return found == usual.end() ? nullptr : &found->second;
           });
  });
}

TORCH_LIBRARY(lockstep_test, library) {
  library.def("portable_key() -> str", [] { return std::string(c10::toString(kPortableKey)); });
  library.def("covers(str name) -> bool", CoversAnyOverload);
  library.def("resize(Tensor image, int[2] size, bool is_bicubic) -> Tensor",
              [](const at::Tensor& image, std::array<int64_t, 2> size, bool is_bicubic) {
                return ResizeImage(image, size,
                                   is_bicubic ? ResizeFilter::kBicubic : ResizeFilter::kBilinear);
              });
}

}  // namespace
}  // namespace lockstep
