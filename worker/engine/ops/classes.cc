#include "worker/engine/ops/classes.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "worker/engine/kernels/fused.h"

namespace lockstep {
namespace {

// Returns the ids relative to a slice, with 0 for those outside it, and a mask of those outside.
std::pair<at::Tensor, at::Tensor> Localise(const at::Tensor& ids, int64_t begin, int64_t length) {
  const at::Tensor outside = ids.lt(begin).logical_or(ids.ge(begin + length));
  return {ids.sub(begin).masked_fill(outside, 0), outside};
}

at::Tensor EmbeddingSlice(const at::Tensor& table, const at::Tensor& ids, int64_t padding,
                          int64_t begin) {
  const auto [local, outside] = Localise(ids, begin, table.size(0));
  const bool has_padding = padding >= begin && padding < begin + table.size(0);
  return at::embedding(table, local, has_padding ? padding - begin : -1)
      .masked_fill(outside.unsqueeze(-1), 0);
}

at::Tensor ClassLoss(const at::Tensor& statistics, const at::Tensor& targets, int64_t ignored) {
  return RowLosses(statistics, targets, ignored).sum();
}

at::Tensor ClassTally(const at::Tensor& best, const at::Tensor& targets, int64_t ignored) {
  const at::Tensor slices = best.select(1, 0).argmax(0, /*keepdim=*/true);
  const at::Tensor classes = best.select(1, 1).gather(0, slices).view(targets.sizes());
  const at::Tensor counts = targets.ne(ignored);
  return at::stack({classes.to(at::kLong).eq(targets).logical_and(counts).sum(), counts.sum()});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("embedding_slice(Tensor table, Tensor ids, int padding, int begin) -> Tensor",
              EmbeddingSlice);
  library.def("class_statistics(Tensor logits, Tensor targets, int begin) -> Tensor",
              ClassStatistics);
  library.def("class_loss(Tensor statistics, Tensor targets, int ignored) -> Tensor", ClassLoss);
  library.def("best_classes(Tensor logits, Tensor targets, int begin) -> Tensor", BestClasses);
  library.def("class_tally(Tensor best, Tensor targets, int ignored) -> Tensor", ClassTally);
}

at::Tensor ClassStatistics(const at::Tensor& logits, const at::Tensor& targets, int64_t begin) {
  const auto [local, outside] = Localise(targets, begin, logits.size(1));
  const auto [totals, picked] = LogSumExpAndPick(logits, local, /*is_shifted=*/false);
  return at::stack({totals, picked.masked_fill(outside, 0)}).unsqueeze(0);
}

at::Tensor BestClasses(const at::Tensor& logits, const at::Tensor& /*targets*/, int64_t begin) {
  const auto [peaks, classes] = logits.max(1);
  return at::stack({peaks.to(at::kDouble), classes.add(begin).to(at::kDouble)}).view({1, 2, -1});
}

at::Tensor RowLosses(const at::Tensor& statistics, const at::Tensor& targets, int64_t ignored) {
  const at::Tensor losses =
      statistics.select(1, 0).logsumexp(0).sub(statistics.select(1, 1).sum(0));
  return losses.masked_fill(targets.eq(ignored), 0);
}

}  // namespace lockstep
