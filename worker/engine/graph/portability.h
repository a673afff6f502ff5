#pragma once

#include <string>

#include "worker/engine/graph/graph.h"
#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// Names the first node of the graph that portable arithmetic does not cover, and its argument if
// that is the cause. Returns "" if there is none. `recorded` is empty for a built-in model.
std::string WhatIsNotPortable(const Graph& graph, const RecordedShapes& recorded);

}  // namespace lockstep
