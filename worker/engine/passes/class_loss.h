// The passes that work on a model's cross-entropy. They follow RunPasses.
#pragma once

#include <optional>

#include "worker/engine/models/model.h"

namespace lockstep {

// Returns the index of the node that compares the model's scores with classes. There is none if the
// graph has several such nodes, or if that node is not in the last unit.
std::optional<int> FindClassLoss(const Model& model);

// Replaces a linear layer and the summed cross-entropy of its results by lockstep::head_loss, which
// makes no tensor of all logits. The graph stays as it is if it has no such pair, or if the layer
// has fewer than `least_classes` outputs.
void JoinHeadAndLoss(Model& model, int64_t least_classes);

// Gives the graph a tally of the right predictions, if FindClassLoss finds a node.
void AddClassTally(Model& model);

// Records the shape of a `value` that holds the class statistics of `targets`, if the model is
// imported; see ops/classes.h.
void RecordStatistics(ValueId targets, ValueId value, Model& model);

}  // namespace lockstep
