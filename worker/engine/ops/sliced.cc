// The operators that work on one slice of a vocabulary. Only a partitioned graph has them.
//
// - lockstep::embedding_slice looks ids up in the rows of a table from `begin` on, and returns
//   zeros for the ids of other slices.
// - lockstep::class_statistics takes the logits of the classes from `begin` on. It returns each
//   row's log-sum-exp, and its target's logit or 0, with the shape [1, 2, rows].
// - lockstep::class_loss computes the summed cross-entropy from the statistics of all slices.
#include <ATen/core/Tensor.h>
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

at::Tensor ClassStatistics(const at::Tensor& logits, const at::Tensor& targets, int64_t begin) {
  const auto [local, outside] = Localise(targets, begin, logits.size(1));
  const auto [totals, picked] = LogSumExpAndPick(logits, local, /*is_shifted=*/false);
  return at::stack({totals, picked.masked_fill(outside, 0)}).unsqueeze(0);
}

at::Tensor ClassLoss(const at::Tensor& statistics, const at::Tensor& targets, int64_t ignored) {
  const at::Tensor losses =
      statistics.select(1, 0).logsumexp(0).sub(statistics.select(1, 1).sum(0));
  return losses.masked_fill(targets.eq(ignored), 0).sum();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("embedding_slice(Tensor table, Tensor ids, int padding, int begin) -> Tensor",
              EmbeddingSlice);
  library.def("class_statistics(Tensor logits, Tensor targets, int begin) -> Tensor",
              ClassStatistics);
  library.def("class_loss(Tensor statistics, Tensor targets, int ignored) -> Tensor", ClassLoss);
}

}  // namespace lockstep
