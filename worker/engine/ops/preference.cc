// The operators of direct preference optimization. A micro-batch has two rows of tokens for each of
// its `pairs`: the chosen answer's, and then the rejected one's.
//
// Both take the class statistics (see classes.h) of the model and of its reference.
// - lockstep::preference_loss returns the mean over the pairs of -log sigmoid(beta × margin).
// - lockstep::preference_tally returns the tally of Graph, in which a positive margin is right.

#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "worker/engine/ops/classes.h"

namespace lockstep {
namespace {

// A pair's margin is by how much more the model has raised the log-probability of the chosen answer
// above the reference's than that of the rejected answer.
at::Tensor Margins(const at::Tensor& statistics, const at::Tensor& reference,
                   const at::Tensor& targets, int64_t ignored, int64_t pairs) {
  // The two log-probabilities of an answer are large and nearly equal, so their tokens are
  // subtracted before they are added up.
  const at::Tensor gains = RowLosses(reference, targets, ignored)
                               .sub(RowLosses(statistics, targets, ignored))
                               .view({pairs, 2, -1})
                               .sum(2);
  return gains.select(1, 0).sub(gains.select(1, 1));
}

at::Tensor PreferenceLoss(const at::Tensor& statistics, const at::Tensor& reference,
                          const at::Tensor& targets, int64_t ignored, int64_t pairs, double beta) {
  return at::log_sigmoid(Margins(statistics, reference, targets, ignored, pairs).mul(beta))
      .mean()
      .neg();
}

at::Tensor PreferenceTally(const at::Tensor& statistics, const at::Tensor& reference,
                           const at::Tensor& targets, int64_t ignored, int64_t pairs) {
  const at::Tensor right = Margins(statistics, reference, targets, ignored, pairs).gt(0).sum();
  return at::stack({right, right.new_full({}, pairs)});
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def(
      "preference_loss(Tensor statistics, Tensor reference, Tensor targets, int ignored, "
      "int pairs, float beta) -> Tensor",
      PreferenceLoss);
  library.def(
      "preference_tally(Tensor statistics, Tensor reference, Tensor targets, int ignored, "
      "int pairs) -> Tensor",
      PreferenceTally);
}

}  // namespace
}  // namespace lockstep
