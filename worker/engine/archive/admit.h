#pragma once

#include "absl/status/status.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// Appends a node of an archive to the graph. Its random numbers are made to come from our stream,
// and its training flag to follow the mode. InvalidArgument if it reaches outside its tensors, or
// draws in a way that the stream lacks.
absl::Status Admit(Node node, Graph& graph);

}  // namespace lockstep
