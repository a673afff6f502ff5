// The operators that work on one slice of the classes, those from `begin` on.
//
// - lockstep::class_statistics takes the slice's logits. It returns each row's log-sum-exp, and its
//   target's logit or 0, with the shape [1, 2, rows].
// - lockstep::class_loss computes the summed cross-entropy from the statistics of all slices.
// - lockstep::best_classes returns each prediction's highest logit and the first class that has it,
//   in fp64 and with the shape [1, 2, predictions]. The classes lie along dim 1 of the logits.
// - lockstep::class_tally takes those of all slices, and returns the tally of Graph.
// - lockstep::embedding_slice looks ids up in the slice's rows of a table, and returns zeros for
//   the ids of other slices.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

at::Tensor ClassStatistics(const at::Tensor& logits, const at::Tensor& targets, int64_t begin);
at::Tensor BestClasses(const at::Tensor& logits, const at::Tensor& targets, int64_t begin);

// Returns each row's cross-entropy from the statistics of all slices, with 0 for an ignored row.
at::Tensor RowLosses(const at::Tensor& statistics, const at::Tensor& targets, int64_t ignored);

}  // namespace lockstep
