#pragma once

#include "absl/status/status.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// Gives the role kWritten to each buffer that a node writes, directly or through a view.
//   InvalidArgument: a node writes to a parameter, or addresses a parameter's storage.
absl::Status FindWrittenBuffers(Graph& graph);

}  // namespace lockstep
