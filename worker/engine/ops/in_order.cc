// lockstep::in_order returns a dense tensor whose dims lie in memory in the given order, the
// outermost first. It copies its argument only if that lies otherwise.
#include <ATen/ops/empty_permuted.h>
#include <torch/library.h>

namespace lockstep {
namespace {

at::Tensor InOrder(const at::Tensor& self, at::IntArrayRef order) {
  if (self.permute(order).is_contiguous()) return self;
  return at::empty_permuted(self.sizes(), order, self.options()).copy_(self);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("in_order(Tensor(a) self, int[] order) -> Tensor(a)", InOrder);
}

}  // namespace lockstep
