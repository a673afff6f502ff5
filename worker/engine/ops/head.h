// The operators that join a language model's output matrix to its loss. They compute the logits
// for one block of rows at a time, and only for the rows that have a target.
//
// A row's logits are scale × (weight input + bias). With a `cap` they are cap × tanh of that.
// `count` is the number of targets that are not `ignored`, or -1 if the host does not know it.
//
// - lockstep::head_loss returns the summed cross-entropy. It computes its gradients in the forward,
//   so that it takes no more products than a linear layer does.
// - lockstep::head_statistics and lockstep::head_best_classes are the operators of classes.h, for a
//   slice of the weight. A row with no target gives zeros. The backward computes the logits again.
#pragma once

#include <cstdint>

namespace lockstep {

// The rows of one block. A GPU needs more of them than a CPU to multiply at full speed.
int64_t HeadBlockRows(int64_t classes, bool is_on_gpu);

}  // namespace lockstep
