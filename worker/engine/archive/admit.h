#pragma once

#include "absl/status/status.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// Appends a node of an archive to the graph, rewritten so that its random numbers come from the
// job's stream and its training flag follows the mode.
//   InvalidArgument: the node reaches outside its tensors, or draws from a distribution that the
//   stream does not offer.
absl::Status Admit(Node node, Graph& graph);

}  // namespace lockstep
